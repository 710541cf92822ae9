#include "core/base/cache.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "core/base/clock.h"

enum { SMALL_VALUE_BYTES = 4096, TREE_NODE_BYTES = 48, CANCEL_CHECK_MS = 100 };

typedef struct item {
    td_cache_key key; /* first, so that the tree compares items and keys alike */
    TAILQ_ENTRY(item) link;
    td_cache *cache;
    uint64_t bytes, used_ms;
    unsigned holders;
    bool is_made;
    td_arena arena;
    _Alignas(max_align_t) char value[];
} item;

typedef TAILQ_HEAD(item_list, item) item_list;

struct td_cache {
    pthread_mutex_t lock;
    pthread_cond_t made;
    void *tree;
    item_list idle;    /* the items without holders, least recently used first */
    item_list evicted; /* freed once the lock is released, since they may hold other items */
    /* The latest large item that had to be made. It is not counted against the capacity, or each
     * use would evict it or the small items that are used with it. */
    item *exempt;
    uint64_t bytes, idle_bytes, capacity;
};

static int key_order(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(td_cache_key));
}

static item *find(const td_cache *cache, const td_cache_key *key)
{
    item **node = tfind(key, &cache->tree, key_order);
    return node ? *node : NULL;
}

/* The size of the cache's own record is counted only for small values. */
static uint64_t bytes_for(size_t size)
{
    return size < SMALL_VALUE_BYTES ? size + sizeof(item) + TREE_NODE_BYTES : size;
}

/* The new item has one holder. NULL when out of memory. */
static item *insert(td_cache *cache, const td_cache_key *key, size_t size)
{
    item *it = malloc(sizeof *it + size);
    if (!it)
        return NULL;
    *it = (item){.key = *key, .cache = cache, .bytes = bytes_for(size), .holders = 1};
    if (!tsearch(it, &cache->tree, key_order)) {
        free(it);
        return NULL;
    }
    cache->bytes += it->bytes;
    return it;
}

static void hold(item *it)
{
    if (it->holders++ > 0)
        return;
    TAILQ_REMOVE(&it->cache->idle, it, link);
    it->cache->idle_bytes -= it->bytes;
}

static void let_go(item *it)
{
    if (--it->holders > 0)
        return;
    it->used_ms = td_now_ms();
    TAILQ_INSERT_TAIL(&it->cache->idle, it, link);
    it->cache->idle_bytes += it->bytes;
}

static void evict(item *it)
{
    td_cache *cache = it->cache;
    tdelete(it, &cache->tree, key_order);
    TAILQ_REMOVE(&cache->idle, it, link);
    TAILQ_INSERT_TAIL(&cache->evicted, it, link);
    cache->bytes -= it->bytes;
    cache->idle_bytes -= it->bytes;
    if (cache->exempt == it)
        cache->exempt = NULL;
}

/* Evicts only items that were last used before `before_ms`. */
static bool make_room(td_cache *cache, uint64_t room, uint64_t before_ms)
{
    uint64_t capacity = cache->capacity + (cache->exempt ? cache->exempt->bytes : 0);
    while (cache->bytes + room > capacity) {
        item *oldest = TAILQ_FIRST(&cache->idle);
        if (oldest && oldest == cache->exempt)
            oldest = TAILQ_NEXT(oldest, link);
        if (!oldest || oldest->used_ms >= before_ms)
            return false;
        evict(oldest);
    }
    return true;
}

static void unlock(td_cache *cache)
{
    item *it = TAILQ_FIRST(&cache->evicted);
    TAILQ_INIT(&cache->evicted);
    pthread_mutex_unlock(&cache->lock);
    for (item *next; it; it = next) {
        next = TAILQ_NEXT(it, link);
        td_arena_free(&it->arena);
        free(it);
    }
}

td_status td_cache_new(td_cache **cache, uint64_t capacity, td_error *err)
{
    *cache = malloc(sizeof **cache);
    if (!*cache)
        return td_fail_memory(err);
    **cache = (td_cache){
        .lock = PTHREAD_MUTEX_INITIALIZER, .made = PTHREAD_COND_INITIALIZER, .capacity = capacity};
    TAILQ_INIT(&(*cache)->idle);
    TAILQ_INIT(&(*cache)->evicted);
    return TD_OK;
}

void td_cache_free(td_cache *cache)
{
    while (cache && !TAILQ_EMPTY(&cache->idle))
        td_cache_expire(cache, UINT64_MAX);
    free(cache);
}

uint64_t td_cache_bytes(td_cache *cache)
{
    pthread_mutex_lock(&cache->lock);
    uint64_t bytes = cache->bytes;
    unlock(cache);
    return bytes;
}

void td_cache_expire(td_cache *cache, uint64_t before_ms)
{
    pthread_mutex_lock(&cache->lock);
    for (item *oldest; (oldest = TAILQ_FIRST(&cache->idle)) && oldest->used_ms < before_ms;)
        evict(oldest);
    unlock(cache);
}

/* ---- Large values ---- */

static void release(void *held)
{
    item *it = held;
    td_cache *cache = it->cache;
    pthread_mutex_lock(&cache->lock);
    let_go(it);
    make_room(cache, 0, UINT64_MAX);
    unlock(cache);
}

/* The lock is held before and after. *made is NULL if an optional item has no room. */
static td_status make(item **made, td_cache *cache, const td_cache_key *key,
                      const td_cache_maker *maker, td_error *err)
{
    if (maker->is_optional && cache->bytes - cache->idle_bytes + maker->room > cache->capacity)
        return TD_OK;
    if (maker->room > cache->capacity / 2)
        cache->exempt = NULL;
    make_room(cache, maker->room, UINT64_MAX);
    item *it = insert(cache, key, maker->size);
    if (!it)
        return maker->is_optional ? TD_OK : td_fail_memory(err);

    unlock(cache);
    td_status status = maker->make(it->value, &it->arena, maker->context, err);
    pthread_mutex_lock(&cache->lock);

    pthread_cond_broadcast(&cache->made);
    if (status != TD_OK) {
        let_go(it);
        evict(it);
        return status;
    }
    it->is_made = true;
    it->bytes += it->arena.bytes;
    cache->bytes += it->arena.bytes;
    if (!maker->is_optional && it->bytes > cache->capacity / 2)
        cache->exempt = it;
    *made = it;
    return TD_OK;
}

td_status td_cache_get(const void **value, td_cache *cache, const td_cache_key *key,
                       const td_cache_maker *maker, td_arena *holder, const td_cancel *cancel,
                       td_error *err)
{
    *value = NULL;
    item *it;
    td_status status = TD_OK;
    pthread_mutex_lock(&cache->lock);
    while ((it = find(cache, key)) && !it->is_made) {
        struct timespec deadline = td_deadline_in(CANCEL_CHECK_MS);
        pthread_cond_clockwait(&cache->made, &cache->lock, CLOCK_MONOTONIC, &deadline);
        if ((status = td_check_cancelled(cancel, err)) != TD_OK) {
            unlock(cache);
            return status;
        }
    }
    if (it)
        hold(it);
    else if (maker)
        status = make(&it, cache, key, maker, err);
    make_room(cache, 0, UINT64_MAX);
    if (it && cache->bytes > cache->capacity)
        holder->bytes += it->bytes;
    unlock(cache);
    if (!it)
        return status;
    TD_TRY(td_arena_defer(holder, release, it, err));
    *value = it->value;
    return TD_OK;
}

td_status td_cache_hold(const void *value, td_arena *holder, td_error *err)
{
    item *it = (void *)((char *)value - offsetof(item, value));
    pthread_mutex_lock(&it->cache->lock);
    hold(it);
    unlock(it->cache);
    return td_arena_defer(holder, release, it, err);
}

/* ---- Small values ---- */

bool td_cache_read(void *value, size_t size, td_cache *cache, const td_cache_key *key)
{
    pthread_mutex_lock(&cache->lock);
    item *it = find(cache, key);
    if (it) {
        hold(it);
        memcpy(value, it->value, size);
        let_go(it);
    }
    unlock(cache);
    return it != NULL;
}

void td_cache_write(td_cache *cache, const td_cache_key *key, const void *value, size_t size,
                    uint64_t since_ms)
{
    pthread_mutex_lock(&cache->lock);
    bool is_wanted = !find(cache, key) && make_room(cache, bytes_for(size), since_ms);
    item *it = is_wanted ? insert(cache, key, size) : NULL;
    if (it) {
        memcpy(it->value, value, size);
        it->is_made = true;
        let_go(it);
    }
    unlock(cache);
}
