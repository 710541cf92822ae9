/* How the vector kernels fetch and store. See vector.h. */
#pragma once

#include "kernels/isa.h"

enum { CACHE_LINE = 64, NEAR_BYTES = 2048, FAR_BYTES = 32768 };

/* Asks early for the lines of src[from, to) that a call for src[0, from) did not. They come from
 * memory into the second-level cache, since the first level's miss buffers are busy with our
 * stores, and move up shortly before they are read. */
TD_INLINE void prefetch(const uint8_t *src, size_t from, size_t to)
{
    TD_UNROLL(2)
    for (size_t at = (from + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; at < to; at += CACHE_LINE) {
        __builtin_prefetch(src + NEAR_BYTES + at, 0, 3);
        __builtin_prefetch(src + FAR_BYTES + at, 0, 2);
    }
}

/* A NaN among the values must be TD_NAN_F32, which each target's conversion maps to its own. */
TD_INLINE void store_step(uint8_t *dst, v_pair values, td_target to)
{
    if (to == TD_TO_F32) {
        memcpy(dst, &values.low, sizeof(v_f32));
        memcpy(dst + sizeof(v_f32), &values.high, sizeof(v_f32));
    } else if (to == TD_TO_F16) {
        store_f16(dst, values.low);
        store_f16(dst + 2 * LANES, values.high);
    } else {
        v_u16 bits = high_halves(round_to_bf16(values.low), round_to_bf16(values.high));
        memcpy(dst, &bits, sizeof bits);
    }
}
