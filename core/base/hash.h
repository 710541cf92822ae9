/* SHA-256, through OpenSSL. Like td_buffer, a hash remembers a failure until it is finished. */
#pragma once

#include <stdbool.h>

#include "core/base/error.h"

enum { TD_HASH_BYTES = 32, TD_TAG_DIGITS = 32 };

typedef struct td_hash {
    struct evp_md_ctx_st *context;
    bool failed;
} td_hash;

td_hash td_hash_begin(void);
/* SHA-1 instead, only for names that git gives. It fills the first 20 bytes of a digest. */
td_hash td_hash_begin_sha1(void);
void td_hash_bytes(td_hash *hash, const void *bytes, size_t length);
void td_hash_u64(td_hash *hash, uint64_t value);
/* Hashes the length too, so that neighbouring fields cannot run together. */
void td_hash_field(td_hash *hash, const void *bytes, size_t length);

/* Both release the hash. A tag is the first half of the digest in hex: a revision or an ETag. */
td_status td_hash_end(uint8_t digest[TD_HASH_BYTES], td_hash *hash, td_error *err);
td_status td_hash_end_tag(char tag[TD_TAG_DIGITS + 1], td_hash *hash, td_error *err);
