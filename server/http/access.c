#include "server/http/access.h"

#include <strings.h>

#include "core/base/log.h"
#include "core/catalog/scope.h"

void td_access_init(td_access *access, const td_address *address)
{
    *access = (td_access){.address = address, .lock = PTHREAD_MUTEX_INITIALIZER};
}

static void replace_tokens(td_access *access, td_buffer tokens, bool needs_token)
{
    pthread_mutex_lock(&access->lock);
    td_buffer old = access->tokens;
    access->tokens = tokens;
    access->needs_token = needs_token;
    pthread_mutex_unlock(&access->lock);
    td_tokens_free(&old);
}

void td_access_set_tokens(td_access *access, td_buffer *tokens)
{
    replace_tokens(access, *tokens, tokens->length != 0);
    *tokens = (td_buffer){0};
}

/* Takes over the reference. Without memory the token is left out, and so lets nobody in. */
static void append_token(td_buffer *tokens, td_token *token)
{
    if (token)
        td_buffer_append(tokens, &token, sizeof(td_token *));
    if (tokens->failed)
        td_token_unref(token);
}

/* Only one thread at a time replaces the tokens, so that one reads them without the lock. */
void td_access_narrow(td_access *access, const td_buffer *tokens)
{
    td_buffer both = {0};
    for (size_t i = 0; i < TD_ITEM_COUNT(tokens, td_token *); i++) {
        td_token *next = TD_ITEMS(tokens, td_token *)[i];
        const td_token *known = td_tokens_find(&access->tokens, next->digest);
        if (known)
            append_token(&both, td_token_intersect(next, known));
        else if (!access->needs_token)
            append_token(&both, td_token_ref(next));
    }
    if (tokens->length)
        replace_tokens(access, both, true);
}

void td_access_free(td_access *access)
{
    td_tokens_free(&access->tokens);
}

/* ---- Scopes ---- */

void td_access_sweep(td_access *access, const td_snapshot *current)
{
    td_buffer scoped = {0}; /* freeing a catalog takes too long to hold the lock */
    pthread_mutex_lock(&access->lock);
    for (size_t i = 0; i < TD_ITEM_COUNT(&access->tokens, td_token *); i++)
        if (TD_ITEMS(&access->tokens, td_token *)[i]->scope)
            append_token(&scoped, td_token_ref(TD_ITEMS(&access->tokens, td_token *)[i]));
    pthread_mutex_unlock(&access->lock);
    for (size_t i = 0; i < TD_ITEM_COUNT(&scoped, td_token *); i++)
        td_token_forget(TD_ITEMS(&scoped, td_token *)[i], current);
    td_tokens_free(&scoped);
}

static bool matches_a_model(td_text glob, const td_snapshot *snapshot)
{
    for (size_t i = 0; i < snapshot->model_count; i++)
        if (td_scope_has(glob, snapshot->models[i]))
            return true;
    return false;
}

void td_access_check_scopes(td_access *access, const td_snapshot *current)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&access->tokens, td_token *); i++) {
        const td_token *token = TD_ITEMS(&access->tokens, td_token *)[i];
        td_text glob, rest = token->scope ? td_text_of(token->scope) : (td_text){0};
        for (unsigned number = 1; td_text_next(&glob, &rest, ','); number++)
            if (!matches_a_model(glob, current))
                td_log_warning("glob %u on line %u of the token file matches no model; globs match "
                               "whole ids, so write FOLDER/* for a folder or a repo",
                               number, token->line);
    }
}

/* ---- Requests ---- */

static bool is_local_host(const td_access *access, const char *header)
{
    char host[sizeof access->address->host];
    bool bracketed = header[0] == '[';
    size_t length = strcspn(header + bracketed, bracketed ? "]" : ":");
    if (length >= sizeof host)
        return false;
    memcpy(host, header + bracketed, length);
    host[length - (length && host[length - 1] == '.')] = '\0';
    return td_is_loopback_literal(host) || strcasecmp(host, "localhost") == 0 ||
           td_ends_with(host, ".localhost") || strcasecmp(host, access->address->host) == 0;
}

/* A web page can reach loopback by pointing its own name at 127.0.0.1, but cannot change Host. */
td_status td_access_check_host(const td_access *access, const char *host, td_error *err)
{
    if (!host || !access->address->is_loopback || access->needs_token ||
        is_local_host(access, host))
        return TD_OK;
    return td_fail(err, TD_FORBIDDEN_HOST,
                   "the Host '%.100s' is not local; use localhost or 127.0.0.1, or start tensord "
                   "with --token-file",
                   host);
}

td_status td_access_check_token(td_token **token, td_access *access, td_text bearer, td_error *err)
{
    *token = NULL;
    if (!access->needs_token)
        return TD_OK;
    if (!bearer.data)
        return td_fail(err, TD_UNAUTHORIZED, "this server needs `Authorization: Bearer TOKEN`");

    uint8_t digest[TD_HASH_BYTES];
    TD_TRY(td_token_digest(digest, td_text_trim(bearer), err));
    pthread_mutex_lock(&access->lock);
    td_token *found = td_tokens_find(&access->tokens, digest);
    *token = found ? td_token_ref(found) : NULL;
    pthread_mutex_unlock(&access->lock);
    if (!found)
        return td_fail(err, TD_UNAUTHORIZED,
                       "the bearer token is wrong; ask the server's operator");
    return TD_OK;
}

void td_access_find_named(td_buffer *tokens, td_access *access, td_text name)
{
    pthread_mutex_lock(&access->lock);
    for (size_t i = 0; i < TD_ITEM_COUNT(&access->tokens, td_token *); i++) {
        td_token *token = TD_ITEMS(&access->tokens, td_token *)[i];
        if (td_text_is(name, td_token_name(token)))
            append_token(tokens, td_token_ref(token));
    }
    pthread_mutex_unlock(&access->lock);
}
