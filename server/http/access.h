/* Who may send requests: the holders of a token or, if none is set, programs on this machine. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "core/base/buffer.h"
#include "server/http/listener.h"

enum { TD_MIN_TOKEN_LENGTH = 16 };

typedef struct td_access {
    const td_address *address;
    atomic_bool needs_token;
    pthread_mutex_t lock;
    td_buffer token_digests; /* the tokens themselves are not kept */
} td_access;

/* Appends the digest of each token in the file. */
td_status td_read_tokens(td_buffer *digests, const char *path, td_error *err);

void td_access_init(td_access *access, const td_address *address);
/* Takes ownership of the digests, which replace the previous ones. With none, no token is
 * needed. */
void td_access_set_tokens(td_access *access, td_buffer *digests);
/* Keeps only the access that both the current digests and these would allow. */
void td_access_narrow(td_access *access, const td_buffer *digests);
void td_access_free(td_access *access);

/* The argument of these is a header's value, or NULL if the header is absent. */
td_status td_access_check_host(const td_access *access, const char *host, td_error *err);
td_status td_access_check_token(td_access *access, const char *authorization, td_error *err);
