/* A walk says where the items of a result lie in a flat array: for each start in turn, every
 * combination of the axes, last axis fastest. Slices, rows, shards and stored strides all become
 * one. An item is an element, or a block once td_walk_in_blocks has been applied. */
#pragma once

#include "core/base/arena.h"
#include "core/base/scratch.h"

typedef struct td_axis {
    uint64_t count, stride;
} td_axis;

typedef struct td_walk {
    uint64_t *starts;
    size_t start_count;
    td_axis *axes;
    size_t ndim;
} td_walk;

/* Every item of this shape. NULL strides are those of row-major order. False when out of memory. */
bool td_walk_init(td_walk *walk, const uint64_t *shape, const uint64_t *strides, size_t ndim,
                  td_arena *arena);
/* Drops axes of one item and joins neighbours that run on, so that equal walks look equal. */
void td_walk_simplify(td_walk *walk);
/* Whether a simplified walk is one run of the array. */
bool td_walk_is_run(const td_walk *walk);
/* Whether a simplified walk goes across the array's rows, as it does for a transpose. */
bool td_walk_is_crosswise(const td_walk *walk);
/* Makes a simplified walk count in blocks. False, and no change, if it takes part of a block. */
bool td_walk_in_blocks(td_walk *walk, uint64_t block_elements);

/* The flat array. */
typedef struct td_items {
    td_status (*read)(void *context, uint8_t *dst, uint64_t first, size_t count, td_error *err);
    void *context;
    size_t item_bytes;
    td_scratch *span; /* for a read that covers several runs and the gaps between them */
} td_items;

/* Copies items [first, first + count) of the walk's result to dst, reading in storage order. */
td_status td_walk_gather(uint8_t *dst, const td_walk *walk, const td_items *items, uint64_t first,
                         size_t count, td_error *err);
/* The most memory that td_walk_gather takes, `span` included. */
uint64_t td_walk_memory(const td_walk *walk);
