#include "core/base/cache.h"

#include <assert.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

typedef struct cached {
    td_cache_key key; /* first, so that the tree compares entries and keys alike */
    TAILQ_ENTRY(cached) by_age;
    size_t size;
    uint8_t result[];
} cached;

struct td_cache {
    pthread_mutex_t lock;
    void *tree;
    TAILQ_HEAD(, cached) entries; /* oldest first */
    uint64_t bytes, capacity;
};

static int key_order(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(td_cache_key));
}

static uint64_t cost_of(size_t size)
{
    enum { TREE_NODE_AND_MALLOC = 48 };
    return sizeof(cached) + size + TREE_NODE_AND_MALLOC;
}

static void evict_oldest(td_cache *cache)
{
    cached *oldest = TAILQ_FIRST(&cache->entries);
    TAILQ_REMOVE(&cache->entries, oldest, by_age);
    tdelete(oldest, &cache->tree, key_order);
    cache->bytes -= cost_of(oldest->size);
    free(oldest);
}

td_status td_cache_new(td_cache **cache, uint64_t capacity_bytes, td_error *err)
{
    *cache = malloc(sizeof **cache);
    if (!*cache)
        return td_fail_memory(err);
    **cache = (td_cache){.lock = PTHREAD_MUTEX_INITIALIZER, .capacity = capacity_bytes};
    TAILQ_INIT(&(*cache)->entries);
    return TD_OK;
}

void td_cache_free(td_cache *cache)
{
    while (cache && cache->bytes)
        evict_oldest(cache);
    free(cache);
}

bool td_cache_get(void *result, size_t size, td_cache *cache, const td_cache_key *key)
{
    if (!cache)
        return false;
    pthread_mutex_lock(&cache->lock);
    cached **node = tfind(key, &cache->tree, key_order);
    if (node) {
        assert((*node)->size == size);
        memcpy(result, (*node)->result, size);
        TAILQ_REMOVE(&cache->entries, *node, by_age);
        TAILQ_INSERT_TAIL(&cache->entries, *node, by_age);
    }
    pthread_mutex_unlock(&cache->lock);
    return node != NULL;
}

void td_cache_put(td_cache *cache, const td_cache_key *key, const void *result, size_t size)
{
    cached *made = cache ? malloc(sizeof *made + size) : NULL;
    if (!made)
        return;
    *made = (cached){.key = *key, .size = size};
    memcpy(made->result, result, size);

    pthread_mutex_lock(&cache->lock);
    cached **node = tsearch(made, &cache->tree, key_order);
    if (node && *node == made) {
        TAILQ_INSERT_TAIL(&cache->entries, made, by_age);
        cache->bytes += cost_of(size);
    } else {
        free(made);
    }
    while (cache->bytes > cache->capacity)
        evict_oldest(cache);
    pthread_mutex_unlock(&cache->lock);
}
