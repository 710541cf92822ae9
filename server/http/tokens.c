#include "server/http/tokens.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/small_file.h"
#include "core/catalog/scope.h"

#define HOW_TO_MAKE_ONE "make one with `echo hf_$(openssl rand -hex 32)`"

enum {
    MAX_NAME_LENGTH = 64,
    /* Enough for the keys of the longest token file three times, as a reload holds them. */
    SECURE_HEAP_BYTES = 16 << 20,
};

/* ---- One token ---- */

static td_token *token_new(void)
{
    td_token *token = malloc(sizeof *token);
    if (token)
        *token = (td_token){.references = 1, .lock = PTHREAD_MUTEX_INITIALIZER};
    return token;
}

td_token *td_token_ref(td_token *token)
{
    token->references++;
    return token;
}

void td_token_unref(td_token *token)
{
    if (!token || --token->references > 0)
        return;
    td_snapshot_unref(token->scoped);
    OPENSSL_secure_clear_free(token->signing_key, TD_SIGNING_KEY_BYTES);
    free(token->name);
    free(token->scope);
    free(token);
}

/* OpenSSL's secure heap is left out of core dumps. */
static uint8_t *signing_key_new(void)
{
    bool has_heap = CRYPTO_secure_malloc_initialized() ||
                    CRYPTO_secure_malloc_init(SECURE_HEAP_BYTES, TD_SIGNING_KEY_BYTES);
    return has_heap ? OPENSSL_secure_zalloc(TD_SIGNING_KEY_BYTES) : NULL;
}

/* The key is "AWS4" and the secret. HMAC pads a key with zeros to 64 bytes, and replaces a longer
 * one with its digest. Doing so here means that a long token cannot be read back even from this. */
static td_status set_signing_key(td_token *token, td_text secret, td_error *err)
{
    static const char prefix[4] = {'A', 'W', 'S', '4'};
    if (!(token->signing_key = signing_key_new()))
        return td_fail_memory(err);
    if (sizeof prefix + secret.length <= TD_SIGNING_KEY_BYTES) {
        memcpy(token->signing_key, prefix, sizeof prefix);
        memcpy(token->signing_key + sizeof prefix, secret.data, secret.length);
        return TD_OK;
    }
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, prefix, sizeof prefix);
    td_hash_bytes(&hash, secret.data, secret.length);
    return td_hash_end(token->signing_key, &hash, err);
}

td_status td_token_digest(uint8_t digest[TD_HASH_BYTES], td_text text, td_error *err)
{
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, text.data, text.length);
    return td_hash_end(digest, &hash, err);
}

td_token *td_token_intersect(const td_token *token, const td_token *other)
{
    td_token *both = token_new();
    if (!both)
        return NULL;
    memcpy(both->digest, token->digest, sizeof both->digest);
    td_buffer scope = {0};
    if (token->scope)
        td_buffer_puts(&scope, token->scope);
    if (other->scope)
        td_buffer_printf(&scope, "%s%s", token->scope ? " " : "", other->scope);
    both->scope = scope.data;
    both->name = token->name ? strdup(token->name) : NULL;
    both->signing_key = signing_key_new();
    if (!scope.failed && !both->name == !token->name && both->signing_key) {
        memcpy(both->signing_key, token->signing_key, TD_SIGNING_KEY_BYTES);
        return both;
    }
    td_token_unref(both);
    return NULL;
}

/* ---- What it sees ---- */

static void drop_scoped_unless_of(td_token *token, const td_snapshot *whole)
{
    if (token->whole == whole)
        return;
    td_snapshot_unref(token->scoped);
    token->whole = token->scoped = NULL;
}

td_status td_token_restrict(td_snapshot **snapshot, td_token *token, td_error *err)
{
    if (!td_token_is_scoped(token))
        return TD_OK;
    td_snapshot *whole = *snapshot;
    pthread_mutex_lock(&token->lock);
    drop_scoped_unless_of(token, whole);
    td_status status =
        token->scoped ? TD_OK : td_scope_apply(&token->scoped, whole, token->scope, err);
    token->whole = status == TD_OK ? whole : NULL;
    *snapshot = status == TD_OK ? td_snapshot_ref(token->scoped) : NULL;
    pthread_mutex_unlock(&token->lock);
    td_snapshot_unref(whole);
    return status;
}

void td_token_forget(td_token *token, const td_snapshot *current)
{
    if (!token->scope || pthread_mutex_trylock(&token->lock) != 0)
        return;
    drop_scoped_unless_of(token, current);
    pthread_mutex_unlock(&token->lock);
}

/* ---- A line. No message shows any of it, since any word may be a misplaced token. ---- */

typedef struct fields {
    td_text secret, name, scope; /* `data` is NULL for one that is absent */
} fields;

static bool next_word(td_text *word, td_text *rest)
{
    *rest = td_text_trim(*rest);
    *word = (td_text){rest->data, 0};
    while (word->length < rest->length && !isblank((unsigned char)word->data[word->length]))
        word->length++;
    *rest = (td_text){rest->data + word->length, rest->length - word->length};
    return word->length > 0;
}

/* Whether it has only letters, digits and these marks, and not only marks. */
static bool is_spelled_with(td_text word, const char *marks)
{
    bool has_alphanumeric = false;
    for (size_t at = 0; at < word.length; at++) {
        bool is_alphanumeric = isalnum((unsigned char)word.data[at]);
        if (!is_alphanumeric && !strchr(marks, word.data[at]))
            return false;
        has_alphanumeric |= is_alphanumeric;
    }
    return has_alphanumeric;
}

/* RFC 6750's b64token. A rule of dashes fits that too, so a letter or digit is required. */
static bool is_token(td_text word)
{
    while (word.length && word.data[word.length - 1] == '=')
        word.length--;
    return word.length >= TD_MIN_TOKEN_LENGTH && is_spelled_with(word, "-._~+/");
}

static td_status check_scope(td_text scope, td_error *err)
{
    for (td_text glob, rest = scope; td_text_next(&glob, &rest, ',');)
        if (!glob.length || strchr("\"'", glob.data[0]))
            return td_fail(err, TD_BAD_SETTING,
                           "models= has an empty or quoted glob; write globs with only commas "
                           "between them, as in models=acme/*,gpt2/*");
    return TD_OK;
}

static td_status read_field(fields *line, td_text value, td_error *err)
{
    td_text key;
    td_text_next(&key, &value, '=');
    td_text *field = td_text_is(key, "name")     ? &line->name
                     : td_text_is(key, "models") ? &line->scope
                                                 : NULL;
    if (!field || !value.data)
        return td_fail(err, TD_BAD_SETTING,
                       "only name=NAME and models=GLOB,GLOB may follow a token, with no space "
                       "inside either; put a comment on a line of its own");
    if (field->data)
        return td_fail(err, TD_BAD_SETTING, "%.*s= is given twice; give it once", TD_SHOW(key));
    *field = value;
    if (field == &line->scope)
        return check_scope(value, err);
    /* SigV4 puts the name between '=' and '/', in a list with commas. */
    if (value.length > MAX_NAME_LENGTH || !is_spelled_with(value, "-._@"))
        return td_fail(err, TD_BAD_SETTING,
                       "this name will not do; use up to %d letters, digits and -._@, as in "
                       "name=ci-eval",
                       MAX_NAME_LENGTH);
    if (td_text_compare(value, line->secret) == 0)
        return td_fail(err, TD_BAD_SETTING,
                       "the name is the token itself, and names are logged; choose another");
    return TD_OK;
}

static td_status fill_token(td_token *token, td_text rest, td_error *err)
{
    fields line = {0};
    next_word(&line.secret, &rest);
    if (!is_token(line.secret))
        return td_fail(err, TD_BAD_SETTING,
                       "this line is not a token, a # comment or blank. A token comes first, has "
                       "%d or more letters, digits and -._~+/, and may end in =; " HOW_TO_MAKE_ONE,
                       TD_MIN_TOKEN_LENGTH);
    for (td_text word; next_word(&word, &rest);)
        TD_TRY(read_field(&line, word, err));
    if ((line.name.data && !(token->name = strndup(line.name.data, line.name.length))) ||
        (line.scope.data && !(token->scope = strndup(line.scope.data, line.scope.length))))
        return td_fail_memory(err);
    TD_TRY(set_signing_key(token, line.secret, err));
    return td_token_digest(token->digest, line.secret, err);
}

/* ---- The file ---- */

static td_status add_token(td_buffer *tokens, td_text line, unsigned number, td_error *err)
{
    td_token *token = token_new();
    if (token)
        td_buffer_append(tokens, &token, sizeof(td_token *));
    if (!token || tokens->failed) {
        td_token_unref(token);
        return td_fail_memory(err);
    }
    token->line = number;
    return fill_token(token, line, err);
}

static td_status read_line(td_buffer *tokens, td_text line, unsigned number, td_error *err)
{
    line = td_text_trim(td_text_skip_bom(line)); /* files that are joined keep their marks */
    /* After a bare CR, the next token would become a part of a glob or of a comment. */
    for (size_t at = 0; at < line.length; at++)
        if (iscntrl((unsigned char)line.data[at]) && line.data[at] != '\t')
            return td_fail(err, TD_BAD_SETTING,
                           "this line has a control character; end lines with LF or CRLF");
    return line.length && line.data[0] != '#' ? add_token(tokens, line, number, err) : TD_OK;
}

static int digest_order(const void *left, const void *right)
{
    const td_token *a = *(td_token *const *)left, *b = *(td_token *const *)right;
    int order = memcmp(a->digest, b->digest, TD_HASH_BYTES);
    return order ? order : (a->line > b->line) - (a->line < b->line);
}

static bool are_equal(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

static td_status check_repeats(td_buffer *tokens, const char *path, td_error *err)
{
    td_buffer_sort(tokens, sizeof(td_token *), digest_order);
    for (size_t i = 1; i < TD_ITEM_COUNT(tokens, td_token *); i++) {
        const td_token *a = TD_ITEMS(tokens, td_token *)[i - 1];
        const td_token *b = TD_ITEMS(tokens, td_token *)[i];
        if (memcmp(a->digest, b->digest, TD_HASH_BYTES) == 0 &&
            !(are_equal(a->name, b->name) && are_equal(a->scope, b->scope)))
            return td_fail(err, TD_BAD_SETTING,
                           "%.400s:%u: line %u has this token with another name or other models; "
                           "remove one of the two",
                           path, b->line, a->line);
    }
    return TD_OK;
}

td_status td_tokens_parse(td_buffer *tokens, td_text lines, const char *path, td_error *err)
{
    td_text line;
    for (unsigned number = 1; td_text_next(&line, &lines, '\n'); number++)
        if (read_line(tokens, line, number, err) != TD_OK)
            return td_error_context(err, "%.400s:%u", path, number);
    if (!tokens->length)
        return td_fail(err, TD_BAD_SETTING, "'%s' holds no token; " HOW_TO_MAKE_ONE, path);
    return check_repeats(tokens, path, err);
}

td_status td_tokens_read(td_buffer *tokens, const char *path, td_error *err)
{
    td_buffer text = {0};
    TD_TRY(td_read_small_text(&text, path, err));
    td_status status = td_tokens_parse(tokens, td_text_in(&text), path, err);
    td_wipe_text(&text);
    return status;
}

void td_tokens_free(td_buffer *tokens)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(tokens, td_token *); i++)
        td_token_unref(TD_ITEMS(tokens, td_token *)[i]);
    td_buffer_free(tokens);
}

td_token *td_tokens_find(const td_buffer *tokens, const uint8_t digest[TD_HASH_BYTES])
{
    td_token *found = NULL;
    for (size_t i = 0; i < TD_ITEM_COUNT(tokens, td_token *); i++)
        if (CRYPTO_memcmp(TD_ITEMS(tokens, td_token *)[i]->digest, digest, TD_HASH_BYTES) == 0)
            found = TD_ITEMS(tokens, td_token *)[i];
    return found;
}
