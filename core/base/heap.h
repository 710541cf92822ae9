/* One block of memory that is lent out in pieces. It is for memory that is slow to get from the
 * system, such as a GPU's or pinned memory. Any thread may take and give back. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

#include "core/base/error.h"

enum { TD_HEAP_GRANULE = 64 * 1024 }; /* a piece is a whole number of these */

typedef struct td_heap {
    uint8_t *start; /* never read or written here */
    size_t bytes;
    pthread_mutex_t lock;
    bool *is_taken; /* for each granule */
} td_heap;

/* It borrows the block, whose size must be a whole number of granules. */
td_status td_heap_init(td_heap *heap, void *start, size_t bytes, td_error *err);
void td_heap_free(td_heap *heap);

/* NULL when no gap is large enough. `bytes` is not 0. */
uint8_t *td_heap_take(td_heap *heap, size_t bytes);
void td_heap_give_back(td_heap *heap, const uint8_t *piece, size_t bytes);
bool td_heap_holds(const td_heap *heap, const uint8_t *piece);

/* For a block of anonymous memory: returns the pages that are not lent out to the system. */
void td_heap_trim(td_heap *heap);
