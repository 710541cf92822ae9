/* How the vector kernels fetch and store. See vector.h. */
#pragma once

#include "kernels/isa.h"

enum { CACHE_LINE = 64, FAR_BYTES = 32768, NEAR_BYTES = 4096, NEAR_STEP = 3072 };

/* Asks early for the lines that start in [from, to) of a block of `size` bytes. They come from
 * memory into the second-level cache, since the first level's miss buffers are busy with our
 * stores, and move up before they are read.
 *
 * Among such stores a Zen 5 seems to drop most prefetches, so a line is asked for at several
 * distances. Short blocks ask once, since several of them share a line. */
TD_INLINE void prefetch(const uint8_t *block, size_t size, size_t from, size_t to)
{
    size_t asks = size < CACHE_LINE / 2 ? 1 : 4;
    TD_UNROLL(2)
    for (size_t at = (from + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; at < to; at += CACHE_LINE) {
        TD_UNROLL(4)
        for (size_t ask = 0; ask < asks; ask++)
            __builtin_prefetch(block + at + NEAR_BYTES + ask * NEAR_STEP, 0, 3);
        __builtin_prefetch(block + at + FAR_BYTES, 0, 2);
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
