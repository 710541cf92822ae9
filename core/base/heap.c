#include "core/base/heap.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "core/base/util.h"

td_status td_heap_init(td_heap *heap, void *start, size_t bytes, td_error *err)
{
    *heap = (td_heap){start, bytes, PTHREAD_MUTEX_INITIALIZER,
                      calloc(bytes / TD_HEAP_GRANULE, sizeof(bool))};
    return heap->is_taken ? TD_OK : td_fail_memory(err);
}

void td_heap_free(td_heap *heap)
{
    free(heap->is_taken);
}

/* The first gap that fits, so that few pages are ever touched. */
uint8_t *td_heap_take(td_heap *heap, size_t bytes)
{
    size_t wanted = td_ceil_div(bytes, TD_HEAP_GRANULE), end = 0, gap = 0;
    pthread_mutex_lock(&heap->lock);
    while (gap < wanted && end < heap->bytes / TD_HEAP_GRANULE)
        gap = heap->is_taken[end++] ? 0 : gap + 1;
    if (gap == wanted)
        memset(heap->is_taken + end - gap, true, gap);
    pthread_mutex_unlock(&heap->lock);
    return gap == wanted ? heap->start + (end - gap) * TD_HEAP_GRANULE : NULL;
}

void td_heap_give_back(td_heap *heap, const uint8_t *piece, size_t bytes)
{
    pthread_mutex_lock(&heap->lock);
    memset(heap->is_taken + (piece - heap->start) / TD_HEAP_GRANULE, false,
           td_ceil_div(bytes, TD_HEAP_GRANULE));
    pthread_mutex_unlock(&heap->lock);
}

bool td_heap_holds(const td_heap *heap, const uint8_t *piece)
{
    return (uintptr_t)piece - (uintptr_t)heap->start < heap->bytes;
}

/* A whole gap at a time. Dropping a part of a huge page splits it, and it comes back as small ones.
 */
void td_heap_trim(td_heap *heap)
{
    size_t count = heap->bytes / TD_HEAP_GRANULE;
    pthread_mutex_lock(&heap->lock);
    for (size_t first = 0, end = 0; first < count; first = ++end) {
        while (end < count && !heap->is_taken[end])
            end++;
        if (end > first)
            madvise(heap->start + first * TD_HEAP_GRANULE, (end - first) * TD_HEAP_GRANULE,
                    MADV_DONTNEED);
    }
    pthread_mutex_unlock(&heap->lock);
}
