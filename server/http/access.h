/* Who may send requests: the holders of a token or, if none is set, programs on this machine. */
#pragma once

#include "server/http/listener.h"
#include "server/http/tokens.h"

typedef struct td_access {
    const td_address *address;
    atomic_bool needs_token;
    pthread_mutex_t lock;
    td_buffer tokens; /* td_token * */
} td_access;

void td_access_init(td_access *access, const td_address *address);
/* Takes ownership of the tokens, which replace the previous ones. With none, no token is needed. */
void td_access_set_tokens(td_access *access, td_buffer *tokens);
/* Keeps only the access that both the current tokens and these would allow. */
void td_access_narrow(td_access *access, const td_buffer *tokens);
void td_access_free(td_access *access);

/* Frees the tokens' views of catalogs before this one. */
void td_access_sweep(td_access *access, const td_snapshot *current);
/* Logs each glob that matches no model, since it is probably mistyped. Only for the thread that
 * sets the tokens. */
void td_access_check_scopes(td_access *access, const td_snapshot *current);

/* `host` is NULL if the header is absent. */
td_status td_access_check_host(const td_access *access, const char *host, td_error *err);
/* `bearer.data` is NULL if the client gave none. *token is a new reference, or NULL if no token is
 * needed. */
td_status td_access_check_token(td_token **token, td_access *access, td_text bearer, td_error *err);
/* Appends a reference to each token of this name. Free them with td_tokens_free. */
void td_access_find_named(td_buffer *tokens, td_access *access, td_text name);
