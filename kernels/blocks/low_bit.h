/* ggml's binary, ternary and 2-bit blocks, with one f16 scale. */
#pragma once

#include "kernels/blocks/unpack.h"

/* f16 scale, 128 signs */
TD_UNPACKER(q1_0)
{
    scales[0] = td_leading_f16(block, 0);
    TD_UNROLL(8)
    for (int k = 0; k < 8; k++) {
        memset(codes + 16 * k, -1, 16);
        td_add_bits(codes + 16 * k, block + 2, 2 * k, 2);
    }
}

TD_TABLE int8_t td_byte_of_pair[16] = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
TD_TABLE uint8_t td_pair_in_byte[16] = {3, 12, 48, 192, 3, 12, 48, 192,
                                        3, 12, 48, 192, 3, 12, 48, 192};
/* The code of a bit pair that is alone in either half of a nibble. */
TD_TABLE int8_t td_pair_codes[16] = {-1, 0, 1, 2, 0, 0, 0, 0, 1, 0, 0, 0, 2};

/* f16 scale, 64 bit pairs in order */
TD_UNPACKER(q2_0)
{
    scales[0] = td_leading_f16(block, 0);
    TD_UNROLL(4)
    for (int k = 0; k < 4; k++) {
        int8_t *out = codes + 16 * k;
        for (int i = 0; i < 16; i++)
            out[i] = (int8_t)(td_byte_of_pair[i] + 4 * k);
        td_look_up(out, 16, block + 2);
        for (int i = 0; i < 16; i++) {
            uint8_t pair = (uint8_t)out[i] & td_pair_in_byte[i];
            out[i] = (int8_t)((pair | pair >> 4) & 15);
        }
        td_look_up(out, 16, td_pair_codes);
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
