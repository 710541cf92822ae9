/* Shows that the reference of kernels/quant is valid device code. It is compiled to PTX, whose
 * arithmetic check_ptx.cmake inspects, and is never launched. */
#include "kernels/quant/reference.h"

__global__ void decode_weight(uint8_t *dst, td_quant_layout layout, const uint8_t *const *planes,
                              td_target to)
{
    uint64_t i = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < layout.rows * layout.columns)
        td_write_float(dst + i * TD_TARGET_BYTES(to),
                       td_quant_value(&layout, planes, i / layout.columns, i % layout.columns), to);
}
