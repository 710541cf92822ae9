/* The token file: on each line a token, and perhaps name=NAME and models=GLOB,GLOB. */
#pragma once

#include <pthread.h>

#include "core/catalog/snapshot.h"

enum { TD_MIN_TOKEN_LENGTH = 16, TD_SIGNING_KEY_BYTES = 64 };

/* Reference-counted. The token's own text is not kept. */
typedef struct td_token {
    atomic_uint references;
    uint8_t digest[TD_HASH_BYTES];
    unsigned line;
    char *name;  /* or NULL */
    char *scope; /* see scope.h; NULL for all models */
    /* The key from which SigV4's are derived, in memory that core dumps leave out. */
    uint8_t *signing_key;

    pthread_mutex_t lock;        /* guards the next two */
    td_snapshot *whole, *scoped; /* the latest that it was shown, or NULL; `scoped` holds `whole` */
} td_token;

/* Appends a td_token * for each. `path` is for messages. */
td_status td_tokens_parse(td_buffer *tokens, td_text lines, const char *path, td_error *err);
td_status td_tokens_read(td_buffer *tokens, const char *path, td_error *err);
void td_tokens_free(td_buffer *tokens);

td_status td_token_digest(uint8_t digest[TD_HASH_BYTES], td_text text, td_error *err);
/* Takes as long wherever the digest is. NULL if it is not there. */
td_token *td_tokens_find(const td_buffer *tokens, const uint8_t digest[TD_HASH_BYTES]);

td_token *td_token_ref(td_token *token);
void td_token_unref(td_token *token);
/* A copy of `token` that sees only what `other` sees too. NULL when memory runs out. */
td_token *td_token_intersect(const td_token *token, const td_token *other);

static inline const char *td_token_name(const td_token *token)
{
    return token->name ? token->name : "unnamed";
}

static inline bool td_token_is_scoped(const td_token *token)
{
    return token && token->scope;
}

/* Replaces a reference to the whole catalog with one to what the token may see, or with NULL on
 * failure. The result is kept, so only the first request after a scan pays for it. */
td_status td_token_restrict(td_snapshot **snapshot, td_token *token, td_error *err);
/* Drops what is kept, unless it was made from `current`. */
void td_token_forget(td_token *token, const td_snapshot *current);
