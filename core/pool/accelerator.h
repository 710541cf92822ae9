/* The seam between the pool and a device that can convert for it. */
#pragma once

#include "kernels/kernels.h"

typedef struct td_accelerator td_accelerator;

struct td_accelerator {
    /* How much output one call should carry for the transfers to pay off. */
    size_t chunk_bytes;
    /* Whether this conversion would end sooner here than on `idle_cores` of the CPU. */
    bool (*helps)(td_accelerator *self, td_dtype from, td_target to, uint64_t blocks,
                  unsigned idle_cores);
    /* Any thread may call it. On false, dst is undefined and the CPU does the work. */
    bool (*convert)(td_accelerator *self, uint8_t *dst, const uint8_t *src, td_dtype from,
                    td_target to, size_t blocks);
    void (*free)(td_accelerator *self);
};
