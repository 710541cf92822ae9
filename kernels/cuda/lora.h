/* The CUDA kernel for a LoRA merge: each thread computes one value, by the reference. It is
 * portable C, which lets a machine without a GPU run it.
 *
 * A thread block takes 8 rows by 32 columns, so that a warp reads `down` side by side, and the
 * block's rows share those reads in the cache. */
#pragma once

#include "kernels/cuda/kernel.h"

enum { TD_GPU_LORA_ROWS = TD_GPU_THREADS / TD_LORA_PANEL };

#define TD_GPU_LORA_ACROSS(tile) ((uint32_t)(((tile).columns + TD_LORA_PANEL - 1) / TD_LORA_PANEL))
#define TD_GPU_LORA_BLOCKS(tile) \
    (TD_GPU_LORA_ACROSS(tile) * (uint32_t)(((tile).rows + TD_GPU_LORA_ROWS - 1) / TD_GPU_LORA_ROWS))

TD_INLINE void td_gpu_merge_value(const td_lora_tile *tile, td_target type, uint32_t block,
                                  uint32_t thread)
{
    uint32_t across = TD_GPU_LORA_ACROSS(*tile);
    uint32_t row = block / across * TD_GPU_LORA_ROWS + thread / TD_LORA_PANEL;
    uint32_t column = block % across * TD_LORA_PANEL + thread % TD_LORA_PANEL;
    if (row < tile->rows && column < tile->columns)
        td_lora_add_one(tile, row, column, type);
}

#ifdef __CUDACC__
static __global__ void __launch_bounds__(TD_GPU_THREADS)
    td_merge_tile(td_lora_tile tile, td_target type)
{
    td_gpu_merge_value(&tile, type, blockIdx.x, threadIdx.x);
}
#endif
