/* The CUDA kernel for every type and target. A thread block converts a tile of elements in two
 * steps, with a barrier between them. First, one thread for each stored block unpacks it into
 * shared memory. Then all threads store, with adjacent threads writing adjacent elements.
 *
 * The type and the target are the same for every thread, so switching on them costs next to
 * nothing. The steps are portable C, which lets a machine without a GPU run them. */
#pragma once

#include <assert.h>

#include "kernels/blocks/blocks.h"
#include "kernels/cuda/driver.h"
#include "kernels/plain.h"

enum {
    TD_GPU_THREADS = 256,
    TD_GPU_TILE = 4096,
    TD_GPU_GROUP = 16, /* the fewest elements that share a scale */
    /* Without a gap after each 256 codes, threads that unpack would all hit one memory bank. */
    TD_GPU_GAP = 4,
};

static_assert(TD_GPU_TILE / TD_GPU_GROUP <= TD_GPU_THREADS, "every block needs a thread");

typedef struct td_gpu_tile {
    float scales[TD_GPU_TILE / TD_GPU_GROUP], offsets[TD_GPU_TILE / TD_GPU_GROUP];
    int8_t codes[TD_GPU_TILE + TD_GPU_TILE / TD_MAX_BLOCK_ELEMENTS * TD_GPU_GAP];
} td_gpu_tile;

#define TD_GPU_TILES(job) (((job).elements + TD_GPU_TILE - 1) / TD_GPU_TILE)

TD_INLINE int8_t *td_gpu_code(td_gpu_tile *tile, uint32_t at)
{
    return tile->codes + at + at / TD_MAX_BLOCK_ELEMENTS * TD_GPU_GAP;
}

/* Gives every TD_GPU_GROUP elements of a block a scale and an offset, so that storing is the same
 * for all types. It goes backwards because it works in place. */
TD_INLINE void td_gpu_spread(float *scales, float *offsets, int elements, int group,
                             bool has_offsets)
{
    for (int k = elements / TD_GPU_GROUP - 1; k >= 0; k--) {
        scales[k] = scales[k * TD_GPU_GROUP / group];
        offsets[k] = has_offsets ? offsets[k * TD_GPU_GROUP / group] : 0;
    }
}

#define TD_GPU_UNPACK(ID, name, block_elements, bytes, group, has_offsets, ggml_id)      \
    case TD_##ID: {                                                                      \
        uint32_t at = thread * (block_elements);                                         \
        if (first + at >= end)                                                           \
            break;                                                                       \
        float *scales = tile->scales + at / TD_GPU_GROUP;                                \
        float *offsets = tile->offsets + at / TD_GPU_GROUP;                              \
        td_unpack_##name(td_gpu_code(tile, at), scales, offsets,                         \
                         job.src + (size_t)((first + at) / (block_elements)) * (bytes)); \
        td_gpu_spread(scales, offsets, block_elements, group, has_offsets);              \
        break;                                                                           \
    }

TD_INLINE uint32_t td_gpu_tile_end(td_cuda_job job, uint32_t first)
{
    return job.elements - first < TD_GPU_TILE ? job.elements : first + TD_GPU_TILE;
}

TD_INLINE void td_gpu_unpack(td_gpu_tile *tile, td_cuda_job job, uint32_t index, uint32_t thread)
{
    uint32_t first = index * TD_GPU_TILE, end = td_gpu_tile_end(job, first);
    switch (job.from) {
        TD_BLOCK_TYPES(TD_GPU_UNPACK)
    default:
        break;
    }
}

#define TD_GPU_READ_PLAIN(ID, name, type_class, bytes, exact, ...)                       \
    case TD_##ID:                                                                        \
        td_write_##exact(result, td_read_##name(job.src + (size_t)i * (bytes)), job.to); \
        break;

#define TD_GPU_READ_SUBBYTE(ID, name, type_class, elements, exact)    \
    case TD_##ID:                                                     \
        td_write_##exact(result, td_read_##name(job.src, i), job.to); \
        break;

/* Element i of the job, in the low bytes. */
TD_INLINE uint64_t td_gpu_element(td_gpu_tile *tile, td_cuda_job job, uint32_t i)
{
    uint64_t bits = 0;
    uint8_t *result = (uint8_t *)&bits;
    uint32_t at = i % TD_GPU_TILE, group = at / TD_GPU_GROUP;
    switch (job.from) {
        TD_PLAIN_TYPES(TD_GPU_READ_PLAIN)
        TD_SUBBYTE_TYPES(TD_GPU_READ_SUBBYTE)
    default:
        td_write_float(result,
                       tile->scales[group] * (float)*td_gpu_code(tile, at) - tile->offsets[group],
                       job.to);
    }
    return bits;
}

/* Typed, because memcpy to an address of unknown alignment goes a byte at a time. */
TD_INLINE void td_gpu_put(uint8_t *dst, uint32_t i, uint64_t bits, td_target to)
{
    if (TD_TARGET_BYTES(to) == sizeof(uint16_t))
        ((uint16_t *)dst)[i] = (uint16_t)bits;
    else if (TD_TARGET_BYTES(to) == sizeof(uint32_t))
        ((uint32_t *)dst)[i] = (uint32_t)bits;
    else
        ((uint64_t *)dst)[i] = bits;
}

TD_INLINE void td_gpu_store(td_gpu_tile *tile, td_cuda_job job, uint32_t index, uint32_t thread)
{
    uint32_t first = index * TD_GPU_TILE, end = td_gpu_tile_end(job, first);
    for (uint32_t i = first + thread; i < end; i += TD_GPU_THREADS)
        td_gpu_put(job.dst, i, td_gpu_element(tile, job, i), job.to);
}

#ifdef __CUDACC__
static __global__ void __launch_bounds__(TD_GPU_THREADS) td_convert_tiles(td_cuda_job job)
{
    __shared__ td_gpu_tile tile;
    td_gpu_unpack(&tile, job, blockIdx.x, threadIdx.x);
    __syncthreads();
    td_gpu_store(&tile, job, blockIdx.x, threadIdx.x);
}
#endif
