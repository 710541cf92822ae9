/* What each instruction set's file offers to td_kernels_init. */
#pragma once

#include "kernels/kernels.h"

void td_kernels_use_scalar(td_kernels *kernels);
void td_kernels_use_avx2(td_kernels *kernels);

/* Given an inline convert_<name>(dst, src, count, to), defines its kernel for one target. */
#define TD_DEFINE_KERNEL(name, TARGET)                                                           \
    static void name##_to_##TARGET(uint8_t *restrict dst, const uint8_t *restrict src, size_t n) \
    {                                                                                            \
        convert_##name(dst, src, n, TD_TO_##TARGET);                                             \
    }

#define TD_DEFINE_FLOAT_KERNELS(name) \
    TD_DEFINE_KERNEL(name, F32)       \
    TD_DEFINE_KERNEL(name, F16)       \
    TD_DEFINE_KERNEL(name, BF16)      \
    TD_DEFINE_KERNEL(name, F64)

/* Statements that enter those kernels into the table called `kernels`. */
#define TD_USE_FLOAT_KERNELS(ID, name, ...)                 \
    kernels->convert[TD_##ID][TD_TO_F32] = name##_to_F32;   \
    kernels->convert[TD_##ID][TD_TO_F16] = name##_to_F16;   \
    kernels->convert[TD_##ID][TD_TO_BF16] = name##_to_BF16; \
    kernels->convert[TD_##ID][TD_TO_F64] = name##_to_F64;
