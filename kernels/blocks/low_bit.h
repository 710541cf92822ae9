/* ggml's binary, ternary and 2-bit blocks, with one f16 scale. */
#pragma once

#include "kernels/blocks/grids.h"
#include "kernels/blocks/unpack.h"

/* f16 scale, 128 signs */
TD_UNPACKER(q1_0)
{
    scales[0] = td_load_f16(block);
    TD_UNROLL(16)
    for (int t = 0; t < 16; t++)
        td_put_codes(codes + 8 * t, ~td_bit_masks[block[2 + t]] | TD_EACH_BYTE);
}

/* f16 scale, 64 bit pairs in order */
TD_UNPACKER(q2_0)
{
    scales[0] = td_load_f16(block);
    for (int u = 0; u < 16; u++) {
        codes[4 * u] = (int8_t)((block[2 + u] & 3) - 1);
        codes[4 * u + 1] = (int8_t)((block[2 + u] >> 2 & 3) - 1);
        codes[4 * u + 2] = (int8_t)((block[2 + u] >> 4 & 3) - 1);
        codes[4 * u + 3] = (int8_t)((block[2 + u] >> 6) - 1);
    }
}

/* A byte is a fraction of 256 written in base 3. `width` bytes give all their first digits, then
 * their second ones, and so on. */
TD_INLINE void td_unpack_trits(int8_t *restrict codes, const uint8_t *restrict src, int width,
                               int digits)
{
    for (int i = 0; i < width; i++) {
        uint8_t fraction = src[i];
        TD_UNROLL(5)
        for (int digit = 0; digit < digits; digit++) {
            codes[width * digit + i] = (int8_t)((fraction > 170) - (fraction < 86));
            fraction = (uint8_t)(3 * fraction);
        }
    }
}

/* 48 bytes of five trits, 4 bytes of four, f16 scale */
TD_UNPACKER(tq1_0)
{
    scales[0] = td_load_f16(block + 52);
    td_unpack_trits(codes, block, 32, 5);
    td_unpack_trits(codes + 160, block + 32, 16, 5);
    td_unpack_trits(codes + 240, block + 48, 4, 4);
}

/* 64 bytes of bit pairs, f16 scale */
TD_UNPACKER(tq2_0)
{
    scales[0] = td_load_f16(block + 64);
    td_unpack_bit_pairs(codes, block, 1);
    td_unpack_bit_pairs(codes + 128, block + 32, 1);
}
