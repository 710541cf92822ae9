#include "server/http/access.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <strings.h>

#include "config/small_file.h"
#include "core/base/hash.h"
#include "core/base/text.h"

static td_status digest_token(uint8_t digest[TD_HASH_BYTES], td_text token, td_error *err)
{
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, token.data, token.length);
    return td_hash_end(digest, &hash, err);
}

/* RFC 6750's b64token. A rule of dashes fits that too, so a letter or digit is required. */
static bool is_token(td_text line)
{
    size_t at = 0;
    bool has_alphanumeric = false;
    for (; at < line.length && line.data[at] != '='; at++) {
        bool is_alphanumeric = isalnum((unsigned char)line.data[at]);
        if (!is_alphanumeric && !strchr("-._~+/", line.data[at]))
            return false;
        has_alphanumeric |= is_alphanumeric;
    }
    while (at < line.length && line.data[at] == '=')
        at++;
    return at == line.length && at >= TD_MIN_TOKEN_LENGTH && has_alphanumeric;
}

static td_status add_tokens(td_buffer *digests, td_text lines, const char *path, td_error *err)
{
    td_text line;
    for (unsigned number = 1; td_text_next(&line, &lines, '\n'); number++) {
        line = td_text_trim(line);
        if (!line.length || line.data[0] == '#')
            continue;
        if (!is_token(line)) /* not shown, since it may be a mistyped token */
            return td_fail(err, TD_BAD_SETTING,
                           "%.400s:%u: this line is not a token, a # comment or blank. A token has "
                           "%d or more letters, digits and -._~+/, and may end in =; make one with "
                           "`openssl rand -hex 32`",
                           path, number, TD_MIN_TOKEN_LENGTH);
        uint8_t digest[TD_HASH_BYTES];
        TD_TRY(digest_token(digest, line, err));
        td_buffer_append(digests, digest, sizeof digest);
    }
    return td_buffer_check(digests, err);
}

td_status td_read_tokens(td_buffer *digests, const char *path, td_error *err)
{
    td_buffer text = {0};
    TD_TRY(td_read_small_text(&text, path, err));
    td_status status = add_tokens(digests, td_text_in(&text), path, err);
    td_wipe_text(&text);
    if (status == TD_OK && !digests->length)
        return td_fail(err, TD_BAD_SETTING,
                       "'%s' holds no token; make one with `openssl rand -hex 32`", path);
    return status;
}

void td_access_init(td_access *access, const td_address *address)
{
    *access = (td_access){.address = address, .lock = PTHREAD_MUTEX_INITIALIZER};
}

void td_access_set_tokens(td_access *access, td_buffer *digests)
{
    pthread_mutex_lock(&access->lock);
    td_buffer_free(&access->token_digests);
    access->token_digests = *digests;
    access->needs_token = digests->length != 0;
    pthread_mutex_unlock(&access->lock);
    *digests = (td_buffer){0};
}

static bool is_among(const td_buffer *digests, const void *digest)
{
    bool found = false;
    for (size_t at = 0; at < digests->length; at += TD_HASH_BYTES)
        found |= CRYPTO_memcmp(digests->data + at, digest, TD_HASH_BYTES) == 0;
    return found;
}

void td_access_narrow(td_access *access, const td_buffer *digests)
{
    td_buffer *known = &access->token_digests, both = {0};
    if (!digests->length)
        return;
    pthread_mutex_lock(&access->lock);
    for (size_t at = 0; at < digests->length; at += TD_HASH_BYTES)
        if (!access->needs_token || is_among(known, digests->data + at))
            td_buffer_append(&both, digests->data + at, TD_HASH_BYTES);
    td_buffer_free(known);
    *known = both;
    access->needs_token = true;
    pthread_mutex_unlock(&access->lock);
}

void td_access_free(td_access *access)
{
    td_buffer_free(&access->token_digests);
}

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

td_status td_access_check_token(td_access *access, const char *authorization, td_error *err)
{
    static const char scheme[] = "Bearer ";
    if (!access->needs_token)
        return TD_OK;
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return td_fail(err, TD_UNAUTHORIZED, "this server needs `Authorization: Bearer TOKEN`");

    uint8_t digest[TD_HASH_BYTES];
    TD_TRY(digest_token(digest, td_text_trim(td_text_of(authorization + strlen(scheme))), err));
    pthread_mutex_lock(&access->lock);
    bool accepted = is_among(&access->token_digests, digest);
    pthread_mutex_unlock(&access->lock);
    if (!accepted)
        return td_fail(err, TD_UNAUTHORIZED,
                       "the bearer token is wrong; ask the server's operator");
    return TD_OK;
}
