/* The interface of a device that can convert for the pool. */
#pragma once

#include "kernels/kernels.h"

typedef struct td_accelerator td_accelerator;

typedef struct td_accelerator_usage {
    const char *name;
    int ordinal;
    bool lost;                /* an error has ended its use until the process restarts */
    uint64_t bytes, capacity; /* of device memory */
    uint64_t conversions;     /* calls of convert that it did */
    uint64_t fallbacks;       /* and those that it left to the CPU */
    uint64_t errors;
} td_accelerator_usage;

/* Any thread may call these, except free. */
struct td_accelerator {
    /* How much output one call should carry for the transfers to pay off. */
    size_t chunk_bytes;
    /* Whether this conversion is better done here than on `idle_cores` of the CPU. */
    bool (*helps)(td_accelerator *self, td_dtype from, td_target to, uint64_t blocks,
                  unsigned idle_cores);
    /* On false, dst is undefined and the CPU does the work. */
    bool (*convert)(td_accelerator *self, uint8_t *dst, const uint8_t *src, td_dtype from,
                    td_target to, size_t blocks);
    td_accelerator_usage (*usage)(td_accelerator *self);
    void (*free)(td_accelerator *self);
};

/* The bytes of output for one block of `from`. */
static inline size_t td_converted_block_bytes(td_dtype from, td_target to)
{
    return td_dtypes[from].block_elements * TD_TARGET_BYTES(to);
}
