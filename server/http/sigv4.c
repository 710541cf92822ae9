/* A client signs a canonical form of its request:
 *
 *     GET                                  the method
 *     /repos/acme/llama%40v1/config.json   the path
 *     a=1&b=2                              the query, sorted, without the signature
 *     host:localhost:8470                  each header that it signs, and then an empty line
 *
 *     host                                 their names
 *     UNSIGNED-PAYLOAD                     or the digest of the body
 *
 * The signature is an HMAC of that text's digest, the time and the scope, which is
 * "DATE/REGION/s3/aws4_request". Its key is the secret, put through an HMAC of each part of the
 * scope in turn. */
#include "server/http/sigv4.h"

#include <ctype.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/params.h>
#include <stdlib.h>
#include <strings.h>

#include "server/http/s3_error.h"

#define ALGORITHM "AWS4-HMAC-SHA256"
#define TIME_FORMAT "%Y%m%dT%H%M%SZ"
#define DIGEST_OF_NOTHING "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

enum {
    MAX_SKEW_SECONDS = 15 * 60,
    MAX_LIFE_SECONDS = 7 * 24 * 3600,
    MAX_SIGNED_HEADERS = 64,
    DATE_DIGITS = 8,
    HEX_DIGITS = 2 * TD_HASH_BYTES,
    OPENSSL_STACK_BYTES = 16 * 1024,
};

/* What a request says of its signature. None of it is secret. */
typedef struct claim {
    td_request *request;
    td_params query; /* decoded */
    bool is_presigned;
    td_text credential, signed_headers, signature, time, life;
    td_text access_key, scope;
    const char *payload;
    char date[sizeof "20240131T235959Z"]; /* the Date header, as it is signed */
} claim;

static td_status fail_malformed(const claim *c, const char *cause, td_error *err)
{
    return td_s3_fail(c->request, err, c->is_presigned ? TD_S3_BAD_QUERY : TD_S3_BAD_HEADER, "%s",
                      cause);
}

/* ---- Reading the claim ---- */

static td_text header_or_nothing(const td_request *request, const char *name)
{
    const char *value = td_request_header(request, name);
    return td_text_trim(td_text_of(value ? value : ""));
}

/* Date may take the place of X-Amz-Date, in that header's format or in its own. */
static td_text read_time(claim *c)
{
    td_text time = header_or_nothing(c->request, "X-Amz-Date");
    if (!time.length)
        time = header_or_nothing(c->request, MHD_HTTP_HEADER_DATE);
    struct tm parts = {0};
    if (!strptime(time.data, "%a, %d %b %Y %H:%M:%S", &parts))
        return time;
    return (td_text){c->date, strftime(c->date, sizeof c->date, TIME_FORMAT, &parts)};
}

static void read_header(claim *c, td_text rest)
{
    for (td_text key, value; td_text_next(&value, &rest, ',');) {
        value = td_text_trim(value);
        td_text_next(&key, &value, '=');
        if (td_text_is(key, "Credential"))
            c->credential = value;
        else if (td_text_is(key, "SignedHeaders"))
            c->signed_headers = value;
        else if (td_text_is(key, "Signature"))
            c->signature = value;
    }
    c->time = read_time(c);
    c->payload = td_request_header(c->request, "X-Amz-Content-SHA256");
    if (!c->payload)
        c->payload = DIGEST_OF_NOTHING;
}

static void read_query(claim *c)
{
    c->is_presigned = true;
    c->credential = td_params_get(&c->query, "X-Amz-Credential");
    c->signed_headers = td_params_get(&c->query, "X-Amz-SignedHeaders");
    c->signature = td_params_get(&c->query, "X-Amz-Signature");
    c->time = td_params_get(&c->query, "X-Amz-Date");
    c->life = td_params_get(&c->query, "X-Amz-Expires");
    c->payload = "UNSIGNED-PAYLOAD";
}

static td_status read_claim(claim *c, td_error *err)
{
    const char *header = td_request_header(c->request, MHD_HTTP_HEADER_AUTHORIZATION);
    TD_TRY(td_request_decode_query(&c->query, c->request, err));
    td_text algorithm = td_params_get(&c->query, "X-Amz-Algorithm");
    if (header && td_starts_with(header, ALGORITHM " "))
        read_header(c, td_text_of(header + strlen(ALGORITHM)));
    else if (!header && td_text_is(algorithm, ALGORITHM))
        read_query(c);
    else if (header || algorithm.data || td_params_get(&c->query, "AWSAccessKeyId").data)
        return td_s3_fail(c->request, err, TD_S3_ACCESS_DENIED,
                          "only " ALGORITHM " signatures are accepted; in boto3, pass "
                          "config=Config(signature_version='s3v4')");
    else
        return td_s3_fail(c->request, err, TD_S3_ACCESS_DENIED,
                          "this server needs a signature; give a token's name as the access key, "
                          "and the token as the secret key");
    if (!c->credential.length || !c->signed_headers.length || !c->time.length ||
        c->signature.length != HEX_DIGITS)
        return fail_malformed(c,
                              "a signature needs Credential, SignedHeaders, X-Amz-Date and a "
                              "Signature of 64 digits",
                              err);
    return TD_OK;
}

static td_status check_scope(claim *c, td_error *err)
{
    c->scope = c->credential;
    td_text_next(&c->access_key, &c->scope, '/');
    td_text date, region, rest = c->scope;
    if (td_text_next(&date, &rest, '/') && td_text_next(&region, &rest, '/') &&
        td_text_is(rest, "s3/aws4_request") && date.length == DATE_DIGITS &&
        td_text_starts_with(c->time, date))
        return TD_OK;
    return fail_malformed(
        c, "Credential must be NAME/DATE/REGION/s3/aws4_request, with the day of X-Amz-Date", err);
}

static td_status check_time(const claim *c, time_t now, td_error *err)
{
    struct tm parts = {0};
    const char *end =
        c->time.length == sizeof c->date - 1 ? strptime(c->time.data, TIME_FORMAT, &parts) : NULL;
    if (end != c->time.data + c->time.length)
        return fail_malformed(c, "X-Amz-Date must be a time such as 20240131T235959Z", err);
    uint64_t life = 0;
    if (c->is_presigned &&
        (!c->life.length || !td_parse_u64(&life, c->life) || life > MAX_LIFE_SECONDS))
        return fail_malformed(c, "X-Amz-Expires must be at most 604800 seconds, which is a week",
                              err);
    intmax_t age = now - timegm(&parts);
    if (c->is_presigned && age > (intmax_t)life)
        return td_s3_fail(c->request, err, TD_S3_ACCESS_DENIED,
                          "Request has expired; presign the URL again");
    if (age < -MAX_SKEW_SECONDS || (!c->is_presigned && age > MAX_SKEW_SECONDS))
        return td_s3_fail(c->request, err, TD_S3_SKEWED_CLOCK,
                          "the request's time is %jd seconds from the server's, and the limit is "
                          "%d; correct the clock that is wrong",
                          age < 0 ? -age : age, MAX_SKEW_SECONDS);
    return TD_OK;
}

/* ---- The canonical request ---- */

static td_status encode(td_text *text, td_arena *arena, bool keeps_slashes, td_error *err)
{
    td_buffer encoded = {0};
    td_append_percent_encoded(&encoded, *text, keeps_slashes);
    TD_TRY(td_arena_adopt(arena, &encoded, err));
    *text = td_text_in(&encoded);
    return TD_OK;
}

static int param_order(const void *left, const void *right)
{
    const td_param *a = left, *b = right;
    int order = td_text_compare(a->key, b->key);
    return order ? order : td_text_compare(a->value, b->value);
}

/* Leaves the claim's query encoded. */
static td_status append_query(td_buffer *out, claim *c, td_error *err)
{
    td_param *params = c->query.list;
    for (size_t i = 0; i < c->query.count; i++) {
        TD_TRY(encode(&params[i].key, &c->request->arena, false, err));
        TD_TRY(encode(&params[i].value, &c->request->arena, false, err));
    }
    if (c->query.count)
        qsort(params, c->query.count, sizeof *params, param_order);
    for (size_t i = 0, shown = 0; i < c->query.count; i++)
        if (!c->is_presigned || !td_text_is(params[i].key, "X-Amz-Signature"))
            td_buffer_printf(out, "%s%s=%s", shown++ ? "&" : "", params[i].key.data,
                             params[i].value.data);
    td_buffer_puts(out, "\n");
    return TD_OK;
}

typedef struct header_line {
    td_buffer *out;
    td_text name;
    size_t values;
} header_line;

/* Joins the values of one name with commas, and shortens each run of spaces to one. */
static enum MHD_Result append_value(void *context, enum MHD_ValueKind kind, const char *name,
                                    const char *value)
{
    (void)kind;
    header_line *line = context;
    if (strlen(name) != line->name.length ||
        strncasecmp(name, line->name.data, line->name.length) != 0)
        return MHD_YES;
    td_buffer_puts(line->out, line->values++ ? "," : "");
    td_text text = td_text_trim(td_text_of(value ? value : ""));
    for (const char *c = text.data; c < text.data + text.length; c++)
        if (!isblank((unsigned char)c[0]) || !isblank((unsigned char)c[1]))
            td_buffer_append(line->out, isblank((unsigned char)*c) ? " " : c, 1);
    return MHD_YES;
}

static td_status append_headers(td_buffer *out, const claim *c, td_error *err)
{
    bool has_host = false;
    td_text rest = c->signed_headers, last = td_text_of("");
    header_line line = {.out = out};
    for (size_t count = 0; td_text_next(&line.name, &rest, ';'); last = line.name) {
        if (++count > MAX_SIGNED_HEADERS || td_text_compare(last, line.name) >= 0)
            return fail_malformed(c, "SignedHeaders must be up to 64 names, in order", err);
        has_host |= td_text_is(line.name, "host");
        td_buffer_printf(out, "%.*s:", (int)line.name.length, line.name.data);
        line.values = 0;
        MHD_get_connection_values(c->request->mhd, MHD_HEADER_KIND, append_value, &line);
        td_buffer_puts(out, "\n");
    }
    td_buffer_printf(out, "\n%.*s\n", (int)c->signed_headers.length, c->signed_headers.data);
    return has_host ? TD_OK : fail_malformed(c, "SignedHeaders must include host", err);
}

/* All that follows the path, from the request's arena. */
static td_status write_rest(td_text *rest, claim *c, td_error *err)
{
    td_buffer out = {0};
    td_status status = append_query(&out, c, err);
    if (status == TD_OK)
        status = append_headers(&out, c, err);
    td_buffer_puts(&out, c->payload);
    if (status != TD_OK) {
        td_buffer_free(&out);
        return status;
    }
    *rest = td_text_in(&out);
    return td_arena_adopt(&c->request->arena, &out, err);
}

static td_status text_to_sign(const char **text, const claim *c, td_text path, td_text rest,
                              td_error *err)
{
    uint8_t digest[TD_HASH_BYTES];
    char digits[HEX_DIGITS + 1];
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, c->request->method, strlen(c->request->method));
    td_hash_bytes(&hash, "\n", 1);
    td_hash_bytes(&hash, path.data, path.length);
    td_hash_bytes(&hash, "\n", 1);
    td_hash_bytes(&hash, rest.data, rest.length);
    TD_TRY(td_hash_end(digest, &hash, err));
    td_hex_encode(digits, digest, sizeof digest);
    *text = td_arena_printf(&c->request->arena, ALGORITHM "\n%.*s\n%.*s\n%s", TD_SHOW(c->time),
                            (int)c->scope.length, c->scope.data, digits);
    return *text ? TD_OK : td_fail_memory(err);
}

/* ---- The signature ---- */

/* Set up at startup, since OpenSSL never recovers if it runs out of memory during a first fetch. */
static EVP_MAC_CTX *hmac_sha256;

__attribute__((constructor)) static void set_up_hmac(void)
{
    EVP_MAC *hmac = EVP_MAC_fetch(NULL, "HMAC", NULL);
    hmac_sha256 = hmac ? EVP_MAC_CTX_new(hmac) : NULL;
    EVP_MAC_free(hmac);
    OSSL_PARAM digest[] = {OSSL_PARAM_utf8_string("digest", "SHA256", 6), OSSL_PARAM_END};
    if (hmac_sha256) /* with a key, since only then can it be copied */
        EVP_MAC_init(hmac_sha256, (const uint8_t *)"", 1, digest);
}

/* Replaces the key with the HMAC. HMAC pads a key with zeros, so the rest of it is cleared. */
static bool put_through(EVP_MAC_CTX *hmac, uint8_t key[TD_SIGNING_KEY_BYTES], td_text text)
{
    bool done = EVP_MAC_init(hmac, key, TD_SIGNING_KEY_BYTES, NULL) &&
                EVP_MAC_update(hmac, (const uint8_t *)text.data, text.length) &&
                EVP_MAC_final(hmac, key, &(size_t){0}, TD_HASH_BYTES);
    memset(key + TD_HASH_BYTES, 0, TD_SIGNING_KEY_BYTES - TD_HASH_BYTES);
    return done;
}

/* OpenSSL leaves padded keys on the stack, where a core dump would have them. */
__attribute__((noinline)) static void wipe_stack(void)
{
    char below[OPENSSL_STACK_BYTES];
    explicit_bzero(below, sizeof below);
}

static td_status is_signed_by(bool *is_right, const td_token *token, const claim *c,
                              const char *text, td_error *err)
{
    uint8_t *key = OPENSSL_secure_malloc(TD_SIGNING_KEY_BYTES);
    if (!key)
        return td_fail_memory(err);
    memcpy(key, token->signing_key, TD_SIGNING_KEY_BYTES);
    EVP_MAC_CTX *hmac = hmac_sha256 ? EVP_MAC_CTX_dup(hmac_sha256) : NULL;
    bool done = hmac != NULL;
    for (td_text part, rest = c->scope; done && td_text_next(&part, &rest, '/');)
        done = put_through(hmac, key, part);
    done = done && put_through(hmac, key, td_text_of(text));

    char expected[HEX_DIGITS + 1];
    td_hex_encode(expected, key, TD_HASH_BYTES);
    *is_right = done && CRYPTO_memcmp(expected, c->signature.data, HEX_DIGITS) == 0;
    explicit_bzero(expected, sizeof expected);
    EVP_MAC_CTX_free(hmac);
    OPENSSL_secure_clear_free(key, TD_SIGNING_KEY_BYTES);
    wipe_stack();
    return done ? TD_OK : td_fail_memory(err);
}

/* Tokens share a name while one replaces another. */
static td_status try_path(claim *c, const td_buffer *tokens, td_text path, td_text rest,
                          td_error *err)
{
    const char *text;
    TD_TRY(text_to_sign(&text, c, path, rest, err));
    for (size_t i = 0; i < TD_ITEM_COUNT(tokens, td_token *) && !c->request->token; i++) {
        td_token *token = TD_ITEMS(tokens, td_token *)[i];
        bool is_right;
        TD_TRY(is_signed_by(&is_right, token, c, text, err));
        if (is_right)
            c->request->token = td_token_ref(token);
    }
    return TD_OK;
}

static td_status find_signer(claim *c, const td_buffer *tokens, td_error *err)
{
    td_request *request = c->request;
    TD_TRY(td_buffer_check(tokens, err));
    if (!tokens->length) /* the key is not shown, since the two may have been swapped */
        return td_s3_fail(request, err, TD_S3_UNKNOWN_KEY,
                          "no token has this name; the access key is the name= on a token's line "
                          "in the server's token file, or 'unnamed' if it has none");
    /* Some clients sign the path as they send it, and others with '@' and the like encoded. */
    td_text sent = td_text_of(request->path), encoded, rest;
    TD_TRY(td_percent_decode(&encoded, &request->arena, sent, err));
    TD_TRY(encode(&encoded, &request->arena, true, err));
    TD_TRY(write_rest(&rest, c, err));
    TD_TRY(try_path(c, tokens, encoded, rest, err));
    if (!request->token && td_text_compare(sent, encoded) != 0)
        TD_TRY(try_path(c, tokens, sent, rest, err));
    if (request->token)
        return TD_OK;
    return td_s3_fail(request, err, TD_S3_WRONG_SIGNATURE,
                      "the signature is wrong; the secret key must be the token of that name, and "
                      "a proxy must leave the path and the Host header as they are");
}

td_status td_sigv4_check(td_request *request, time_t now, td_error *err)
{
    claim c = {.request = request};
    TD_TRY(read_claim(&c, err));
    TD_TRY(check_scope(&c, err));
    TD_TRY(check_time(&c, now, err));
    td_buffer tokens = {0};
    td_access_find_named(&tokens, &request->service->access, c.access_key);
    td_status status = find_signer(&c, &tokens, err);
    td_tokens_free(&tokens);
    return status;
}
