#include "server/http/access.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <strings.h>

#include "core/base/hash.h"
#include "core/base/text.h"

enum { LARGEST_TOKEN_FILE = 64 * 1024 };

static td_status digest_token(uint8_t digest[TD_HASH_BYTES], td_text token, td_error *err)
{
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, token.data, token.length);
    return td_hash_end(digest, &hash, err);
}

static td_status add_tokens(td_access *access, td_text lines, td_error *err)
{
    if (lines.length == LARGEST_TOKEN_FILE || memchr(lines.data, '\0', lines.length))
        return td_fail(err, TD_BAD_SETTING,
                       "it is not a short UTF-8 text of tokens, one to a line");
    lines = td_text_skip_bom(lines);
    for (td_text line; td_text_next(&line, &lines, '\n');) {
        line = td_text_trim(line);
        if (!line.length || line.data[0] == '#')
            continue;
        uint8_t digest[TD_HASH_BYTES];
        TD_TRY(digest_token(digest, line, err));
        td_buffer_append(&access->token_digests, digest, sizeof digest);
    }
    TD_TRY(td_buffer_check(&access->token_digests, err));
    if (!access->token_digests.length)
        return td_fail(err, TD_BAD_SETTING,
                       "it holds no token; make one with `openssl rand -hex 32`");
    return TD_OK;
}

static td_status read_tokens(td_access *access, const char *path, td_error *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return td_fail_errno(err, errno, "cannot read it");
    char text[LARGEST_TOKEN_FILE];
    size_t length = fread(text, 1, sizeof text, file);
    td_status status = ferror(file) ? td_fail_errno(err, errno, "cannot read it")
                                    : add_tokens(access, (td_text){text, length}, err);
    OPENSSL_cleanse(text, length);
    fclose(file);
    return status;
}

td_status td_access_init(td_access *access, const td_address *address, const char *token_file,
                         bool allow_anonymous, td_error *err)
{
    *access = (td_access){.address = address};
    if (token_file && allow_anonymous)
        return td_fail(err, TD_BAD_SETTING, "give either --token-file or --allow-anonymous");
    if (!token_file && !allow_anonymous && !address->is_loopback)
        return td_fail(err, TD_BAD_SETTING,
                       "listening beyond loopback lets the network read your models; add "
                       "--token-file FILE, or --allow-anonymous if that is what you want");
    if (token_file && read_tokens(access, token_file, err) != TD_OK)
        return td_fail(err, TD_BAD_SETTING, "--token-file %s: %s", token_file, err->message);
    return TD_OK;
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
    if (!host || !access->address->is_loopback || access->token_digests.length ||
        is_local_host(access, host))
        return TD_OK;
    return td_fail(err, TD_FORBIDDEN_HOST,
                   "the Host '%.100s' is not local; use localhost or 127.0.0.1, or start tensord "
                   "with --token-file",
                   host);
}

td_status td_access_check_token(const td_access *access, const char *authorization, td_error *err)
{
    static const char scheme[] = "Bearer ";
    const td_buffer *known = &access->token_digests;
    if (!known->length)
        return TD_OK;
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return td_fail(err, TD_UNAUTHORIZED, "this server needs `Authorization: Bearer TOKEN`");

    uint8_t digest[TD_HASH_BYTES];
    TD_TRY(digest_token(digest, td_text_trim(td_text_of(authorization + strlen(scheme))), err));
    bool accepted = false;
    for (size_t at = 0; at < known->length; at += sizeof digest)
        accepted |= CRYPTO_memcmp(known->data + at, digest, sizeof digest) == 0;
    if (!accepted)
        return td_fail(err, TD_UNAUTHORIZED,
                       "the bearer token is wrong; ask the server's operator");
    return TD_OK;
}
