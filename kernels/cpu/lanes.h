/* The vector types of an instruction set whose registers hold LANES floats. */
#pragma once

#include "kernels/number.h"

typedef float v_f32 __attribute__((vector_size(4 * LANES)));
typedef int32_t v_i32 __attribute__((vector_size(4 * LANES)));
typedef uint32_t v_u32 __attribute__((vector_size(4 * LANES)));
typedef uint16_t v_u16 __attribute__((vector_size(4 * LANES)));

/* A step of a kernel handles two registers of f32, which fill one register of f16 or bf16. */
enum { STEP = 2 * LANES };
typedef struct v_pair {
    v_f32 low, high;
} v_pair;

/* Rounds to nearest even; the result is the top half of each lane. */
TD_INLINE v_u32 round_to_bf16(v_f32 values)
{
    v_u32 bits = (v_u32)values;
    return bits + 0x7FFF + (bits >> 16 & 1);
}
