/* The CUDA kernel for a quantized weight: each thread computes one value, by the reference. It is
 * portable C, which lets a machine without a GPU run it. */
#pragma once

#include "kernels/cuda/kernel.h"
#include "kernels/quant/reference.h"

#define TD_AREA_VALUES(area) \
    ((uint32_t)(((area).bottom - (area).top) * ((area).right - (area).left)))
#define TD_AREA_BLOCKS(area) ((TD_AREA_VALUES(area) + TD_GPU_THREADS - 1) / TD_GPU_THREADS)

TD_INLINE void td_gpu_decode_value(const td_area_job *job, uint32_t i)
{
    if (i >= TD_AREA_VALUES(job->area))
        return;
    uint32_t width = (uint32_t)(job->area.right - job->area.left);
    float value = td_quant_value(&job->layout, job->planes, job->area.top + i / width,
                                 job->area.left + i % width);
    uint64_t bits = 0;
    td_write_float((uint8_t *)&bits, value, job->to);
    td_gpu_put(job->dst, i, bits, job->to);
}

#ifdef __CUDACC__
/* Without this, each thread copies the job, because its address is taken. */
#if defined(__grid_constant__) && (!defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700)
#define TD_IN_PLACE __grid_constant__
#else
#define TD_IN_PLACE
#endif

static __global__ void __launch_bounds__(TD_GPU_THREADS)
    td_decode_area(const TD_IN_PLACE td_area_job job)
{
    td_gpu_decode_value(&job, blockIdx.x * TD_GPU_THREADS + threadIdx.x);
}
#endif
