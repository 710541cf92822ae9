/* A cache that is bounded in bytes, and evicts the least recently used value that nobody holds.
 * Values are immutable. Any thread may call these. */
#pragma once

#include "core/base/arena.h"
#include "core/base/hash.h"

typedef struct td_cache td_cache;

/* A digest of everything that decides a value. */
typedef struct td_cache_key {
    uint8_t digest[TD_HASH_BYTES];
} td_cache_key;

td_status td_cache_new(td_cache **cache, uint64_t capacity, td_error *err);
/* No value may be held. */
void td_cache_free(td_cache *cache);
uint64_t td_cache_bytes(td_cache *cache);
/* Evicts the values that were last used before this td_now_ms(). */
void td_cache_expire(td_cache *cache, uint64_t before_ms);

/* ---- Large values, which are made once and shared ----
 *
 * A value stays in place until the arena `holder` is freed. If the cache is over its capacity, the
 * value's bytes are added to the holder's. A thread that wants a value while another is making it
 * waits. Failures are not remembered. Of the values that are not optional and take over half of the
 * capacity, the latest is kept beside it. */

typedef struct td_cache_maker {
    /* Fills `size` bytes. What they point to must come from `arena`, which is freed with them. */
    td_status (*make)(void *value, td_arena *arena, void *context, td_error *err);
    void *context;
    size_t size;
    uint64_t room;    /* how many bytes to clear for it first */
    bool is_optional; /* if that room cannot be cleared, make nothing */
} td_cache_maker;

/* *value is NULL if it is not in the cache and is not made. `maker` may be NULL. */
td_status td_cache_get(const void **value, td_cache *cache, const td_cache_key *key,
                       const td_cache_maker *maker, td_arena *holder, const td_cancel *cancel,
                       td_error *err);
/* Gives a value that is already held one more holder. */
td_status td_cache_hold(const void *value, td_arena *holder, td_error *err);

/* ---- Small values, which are copied in and out ---- */

bool td_cache_read(void *value, size_t size, td_cache *cache, const td_cache_key *key);
/* Keeps the value if that evicts nothing used since `since_ms`. Otherwise a pass over more values
 * than fit would evict each one just before the next pass needs it. */
void td_cache_write(td_cache *cache, const td_cache_key *key, const void *value, size_t size,
                    uint64_t since_ms);
