/* Who may ask: the holders of a token or, without one, programs on this machine. */
#pragma once

#include "core/base/buffer.h"
#include "server/http/listener.h"

typedef struct td_access {
    td_buffer token_digests; /* the tokens themselves are not kept */
    const td_address *address;
} td_access;

/* token_file may be NULL. Fails with TD_BAD_SETTING for an open server that nobody asked for. */
td_status td_access_init(td_access *access, const td_address *address, const char *token_file,
                         bool allow_anonymous, td_error *err);
void td_access_free(td_access *access);

/* These take a header's value, or NULL. */
td_status td_access_check_host(const td_access *access, const char *host, td_error *err);
td_status td_access_check_token(const td_access *access, const char *authorization, td_error *err);
