#include "core/source/staging.h"

#include <pthread.h>
#include <stdlib.h>

/* Lookups are linear, so the count is bounded as well as the bytes. */
enum { MAX_ENTRIES = 1024 };

struct td_staged {
    struct td_staged *next; /* less recently used */
    uint64_t serial, size;
    td_stamp stamp;
    size_t users;
    bool ready;
    uint8_t bytes[];
};

struct td_staging {
    pthread_mutex_t lock;
    pthread_cond_t settled;
    td_staged *entries;
    size_t count;
    td_staging_usage usage;
};

td_status td_staging_new(td_staging **staging, uint64_t capacity, td_error *err)
{
    *staging = malloc(sizeof **staging);
    if (!*staging)
        return td_fail_memory(err);
    **staging = (td_staging){.lock = PTHREAD_MUTEX_INITIALIZER,
                             .settled = PTHREAD_COND_INITIALIZER,
                             .usage.capacity = capacity};
    return TD_OK;
}

static void evict(td_staging *staging, td_staged **link)
{
    td_staged *entry = *link;
    *link = entry->next;
    staging->usage.bytes -= entry->size;
    staging->count--;
    free(entry);
}

void td_staging_free(td_staging *staging)
{
    while (staging && staging->entries)
        evict(staging, &staging->entries);
    free(staging);
}

td_staging_usage td_staging_usage_of(td_staging *staging)
{
    pthread_mutex_lock(&staging->lock);
    td_staging_usage usage = staging->usage;
    pthread_mutex_unlock(&staging->lock);
    return usage;
}

/* The link to the entry, or the one that ends the list. */
static td_staged **find(td_staging *staging, uint64_t serial, const td_stamp *stamp)
{
    td_staged **link = &staging->entries;
    while (*link && ((*link)->serial != serial || !td_stamp_equal(&(*link)->stamp, stamp)))
        link = &(*link)->next;
    return link;
}

static bool make_room(td_staging *staging, uint64_t size)
{
    uint64_t in_use = 0;
    for (const td_staged *entry = staging->entries; entry; entry = entry->next)
        in_use += entry->users ? entry->size : 0;
    if (in_use + size > staging->usage.capacity)
        return false;
    while (staging->usage.bytes + size > staging->usage.capacity || staging->count == MAX_ENTRIES) {
        td_staged **oldest = NULL;
        for (td_staged **link = &staging->entries; *link; link = &(*link)->next)
            if (!(*link)->users)
                oldest = link;
        if (!oldest)
            return false;
        evict(staging, oldest);
    }
    return true;
}

/* Takes a use of the ready entry, or of a new one that the caller must fill; NULL without room. */
static td_staged *claim(td_staging *staging, const td_tensor_extra *tensor, const td_stamp *stamp)
{
    td_staged **link;
    while (*(link = find(staging, tensor->serial, stamp)) && !(*link)->ready)
        pthread_cond_wait(&staging->settled, &staging->lock);

    td_staged *entry = *link;
    if (entry) {
        *link = entry->next;
    } else {
        uint64_t size = tensor->storage_bytes;
        entry = make_room(staging, size) ? malloc(sizeof *entry + size) : NULL;
        if (!entry)
            return NULL;
        *entry = (td_staged){.serial = tensor->serial, .size = size, .stamp = *stamp};
        staging->usage.bytes += size;
        staging->count++;
    }
    entry->next = staging->entries;
    entry->users++;
    return staging->entries = entry;
}

td_status td_staging_acquire(td_staged **staged, td_staging *staging, const td_tensor *tensor,
                             const td_file *file, td_stage_fn *stage, void *context, td_error *err)
{
    pthread_mutex_lock(&staging->lock);
    td_staged *entry = *staged = claim(staging, tensor->extra, &file->stamp);
    bool unfilled = entry && !entry->ready;
    pthread_mutex_unlock(&staging->lock);
    if (!unfilled)
        return TD_OK;

    td_status status = stage(context, entry->bytes, err);
    pthread_mutex_lock(&staging->lock);
    entry->ready = true;
    if (status != TD_OK) {
        evict(staging, find(staging, tensor->extra->serial, &file->stamp));
        *staged = NULL;
    }
    pthread_cond_broadcast(&staging->settled);
    pthread_mutex_unlock(&staging->lock);
    return status;
}

void td_staging_release(td_staging *staging, td_staged *staged)
{
    pthread_mutex_lock(&staging->lock);
    staged->users--;
    pthread_mutex_unlock(&staging->lock);
}

const uint8_t *td_staged_bytes(const td_staged *staged)
{
    return staged->bytes;
}
