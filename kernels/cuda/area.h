/* The CUDA kernel for a quantized weight: each thread computes one value, by the reference. It is
 * portable C, which lets a machine without a GPU run it. */
#pragma once

#include "kernels/cuda/kernel.h"
#include "kernels/quant/decode.h"
#include "kernels/quant/reference.h"

/* dst and the planes are device memory. dst is aligned to its elements, which are fewer than 2^31.
 */
typedef struct td_area_job {
    uint8_t *dst;
    const uint8_t *planes[TD_PLANE_COUNT];
    td_quant_layout layout;
    td_area area;
    td_target to;
} td_area_job;

#define TD_AREA_VALUES(area) \
    ((uint32_t)(((area).bottom - (area).top) * ((area).right - (area).left)))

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
