/* A bounded cache of small results, each under a digest of all that decides it. The least recently
 * used go first. NULL is a cache that keeps nothing. */
#pragma once

#include "core/base/hash.h"

typedef struct td_cache td_cache;

typedef struct td_cache_key {
    uint8_t digest[TD_HASH_BYTES];
} td_cache_key;

td_status td_cache_new(td_cache **cache, uint64_t capacity_bytes, td_error *err);
void td_cache_free(td_cache *cache);

/* Copies the result out, if it is there. */
bool td_cache_get(void *result, size_t size, td_cache *cache, const td_cache_key *key);
/* Without room or memory, the result is just not kept. */
void td_cache_put(td_cache *cache, const td_cache_key *key, const void *result, size_t size);
