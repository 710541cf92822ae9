#include "core/base/hash.h"

#include <openssl/evp.h>

#include "core/base/text.h"

/* Fetched once, since OpenSSL would otherwise look the algorithm up, under a lock, for every ETag.
 * Fetched at startup, since OpenSSL never recovers if it runs out of memory during its first
 * fetch. */
static EVP_MD *sha256;

__attribute__((constructor)) static void fetch_sha256(void)
{
    sha256 = EVP_MD_fetch(NULL, "SHA256", NULL);
}

static td_hash begin(const EVP_MD *method)
{
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    return (td_hash){context, !context || !method || !EVP_DigestInit_ex(context, method, NULL)};
}

td_hash td_hash_begin(void)
{
    return begin(sha256);
}

td_hash td_hash_begin_sha1(void)
{
    return begin(EVP_sha1());
}

void td_hash_bytes(td_hash *hash, const void *bytes, size_t length)
{
    if (!hash->failed && !EVP_DigestUpdate(hash->context, bytes, length))
        hash->failed = true;
}

void td_hash_u64(td_hash *hash, uint64_t value)
{
    td_hash_bytes(hash, &value, sizeof value);
}

void td_hash_field(td_hash *hash, const void *bytes, size_t length)
{
    td_hash_u64(hash, length);
    td_hash_bytes(hash, bytes, length);
}

td_status td_hash_end(uint8_t digest[TD_HASH_BYTES], td_hash *hash, td_error *err)
{
    bool done = !hash->failed && EVP_DigestFinal_ex(hash->context, digest, NULL);
    EVP_MD_CTX_free(hash->context);
    *hash = (td_hash){.failed = true};
    return done ? TD_OK : td_fail_memory(err);
}

td_status td_hash_end_tag(char tag[TD_TAG_DIGITS + 1], td_hash *hash, td_error *err)
{
    uint8_t digest[TD_HASH_BYTES];
    TD_TRY(td_hash_end(digest, hash, err));
    td_hex_encode(tag, digest, TD_TAG_DIGITS / 2);
    return TD_OK;
}
