/* What td_kernels_init gets from each instruction set's files, and what those files share. */
#pragma once

#include "kernels/kernels.h"

enum { TD_SMALLEST_GROUP = 16, TD_MAX_GROUPS = TD_MAX_BLOCK_ELEMENTS / TD_SMALLEST_GROUP };

/* What an unpacker makes of one block. */
typedef struct td_unpacked {
    _Alignas(64) int8_t codes[TD_MAX_BLOCK_ELEMENTS];
    float scales[TD_MAX_GROUPS], offsets[TD_MAX_GROUPS];
} td_unpacked;

extern const td_quant_loops td_quant_loops_c, td_quant_loops_avx2;
extern const td_reducers td_reducers_c, td_reducers_avx2;

/* These fill in the converters. */
void td_kernels_use_scalar(td_kernels *kernels);
void td_kernels_use_avx2(td_kernels *kernels);
void td_kernels_use_avx512(td_kernels *kernels);
void td_kernels_use_neon(td_kernels *kernels);

/* The plain C decoder of each block type. The vector kernels also call it, for a block whose scale
 * is infinite or NaN. */
#define TD_DECLARE_DECODER(ID, name, ...)                                                        \
    void td_decode_##name##_c(uint8_t *restrict dst, const uint8_t *restrict src, size_t blocks, \
                              td_target to);
TD_BLOCK_TYPES(TD_DECLARE_DECODER)
#undef TD_DECLARE_DECODER

/* Defines the td_convert_fn name_to_TARGET, which calls convert(dst, src, blocks, to). */
#define TD_DEFINE_KERNEL(name, convert, TARGET)                                                  \
    static void name##_to_##TARGET(uint8_t *restrict dst, const uint8_t *restrict src, size_t n) \
    {                                                                                            \
        convert(dst, src, n, TD_TO_##TARGET);                                                    \
    }

/* The targets that models are run in, which are the ones worth vectorising. */
#define TD_DEFINE_KERNELS(name, convert) \
    TD_DEFINE_KERNEL(name, convert, F32) \
    TD_DEFINE_KERNEL(name, convert, F16) \
    TD_DEFINE_KERNEL(name, convert, BF16)

/* Statements that enter those kernels into the table called `kernels`. */
#define TD_USE_KERNEL(ID, name, TARGET) \
    kernels->convert[TD_##ID][TD_TO_##TARGET] = name##_to_##TARGET;
#define TD_USE_KERNELS(ID, name, ...) \
    TD_USE_KERNEL(ID, name, F32)      \
    TD_USE_KERNEL(ID, name, F16)      \
    TD_USE_KERNEL(ID, name, BF16)

/* The same for td_lora_fn, from add(tile, type). */
#define TD_DEFINE_LORA_KERNEL(add, TARGET)                  \
    static void add_lora_##TARGET(const td_lora_tile *tile) \
    {                                                       \
        add(tile, TD_TO_##TARGET);                          \
    }
#define TD_DEFINE_LORA_KERNELS(add) \
    TD_DEFINE_LORA_KERNEL(add, F32) \
    TD_DEFINE_LORA_KERNEL(add, F16) \
    TD_DEFINE_LORA_KERNEL(add, BF16)
#define TD_USE_LORA_KERNELS                      \
    kernels->add_lora[TD_TO_F32] = add_lora_F32; \
    kernels->add_lora[TD_TO_F16] = add_lora_F16; \
    kernels->add_lora[TD_TO_BF16] = add_lora_BF16;
