/* Conversions between buffers. Every instruction set gives the bytes that plain C gives. */
#pragma once

#include "kernels/dtype.h"

TD_BEGIN_C

/* Part of every ETag. Raise it whenever a conversion's output changes. */
#define TD_CONVERTER_VERSION 1

typedef enum td_target {
    TD_TO_F32,
    TD_TO_F16,
    TD_TO_BF16,
    TD_TO_F64,
    TD_TO_I64,
    TD_TARGET_COUNT
} td_target;

#define TD_TARGET_BYTES(to) ((size_t)((to) == TD_TO_F32 ? 4 : (to) <= TD_TO_BF16 ? 2 : 8))

td_dtype td_target_dtype(td_target to);
/* TD_TARGET_COUNT when nothing converts to this type. */
td_target td_target_of(td_dtype dtype);

/* Whether a kernel exists. None does from a real type or U64 to I64: values would be lost. */
bool td_can_convert(td_dtype from, td_target to);

/* Converts whole blocks. dst and src may have any alignment, and nothing outside them is touched.
 */
typedef void td_convert_fn(uint8_t *restrict dst, const uint8_t *restrict src, size_t blocks);

typedef enum td_isa { TD_ISA_SCALAR, TD_ISA_AVX2, TD_ISA_AVX512, TD_ISA_NEON, TD_ISA_COUNT } td_isa;

extern const char *const td_isa_names[TD_ISA_COUNT];

typedef struct td_kernels {
    td_isa isa;
    td_convert_fn *convert[TD_DTYPE_COUNT][TD_TARGET_COUNT]; /* NULL unless td_can_convert */
} td_kernels;

/* The instruction sets that this build can use on this CPU, as a mask of 1 << td_isa. */
unsigned td_isa_available(void);
/* The mask of `cap` and the sets that it builds on. */
unsigned td_isa_up_to(td_isa cap);

/* Plain C fills every slot; each available set in the mask then replaces what it does faster. */
void td_kernels_init(td_kernels *kernels, unsigned isa_mask);

TD_END_C
