/* ggml's K-quants: 256 elements, whose groups have small integer scales under one f16 scale. */
#pragma once

#include "kernels/blocks/unpack.h"

/* 16 bytes of a 4-bit scale and a 4-bit minimum, 64 bytes of bit pairs, f16 scale, f16 minimum */
TD_UNPACKER(q2_k)
{
    float scale = td_load_f16(block + 80), minimum = td_load_f16(block + 82);
    for (int k = 0; k < 16; k++) {
        scales[k] = scale * (float)(block[k] & 15);
        offsets[k] = minimum * (float)(block[k] >> 4);
    }
    td_unpack_bit_pairs(codes, block + 16, 0);
    td_unpack_bit_pairs(codes + 128, block + 48, 0);
}

/* 32 bytes of third bits, 64 bytes of bit pairs, 16 six-bit scales in 12 bytes, f16 scale */
TD_UNPACKER(q3_k)
{
    uint32_t words[4], top = td_load_u32(block + 104);
    TD_UNROLL(4)
    for (int w = 0; w < 4; w++)
        words[w] = (td_load_u32(block + 96 + 4 * (w % 2)) >> 4 * (w / 2) & 0x0F0F0F0Fu) |
                   (top >> 2 * w & 0x03030303u) << 4;
    uint8_t small[16];
    memcpy(small, words, sizeof small);

    float scale = td_load_f16(block + 108);
    for (int k = 0; k < 16; k++)
        scales[k] = scale * (float)(small[k] - 32);
    td_unpack_bit_pairs(codes, block + 32, 4);
    td_unpack_bit_pairs(codes + 128, block + 64, 4);
    td_add_bit_planes(codes, block, 4);
}

/* The head of Q4_K and Q5_K: f16 scale, f16 minimum, then 8 + 8 six-bit factors in 12 bytes. The
 * last four of each borrow their top two bits from the bytes of the first four. */
TD_INLINE void td_unpack_k_head(float *restrict scales, float *restrict offsets,
                                const uint8_t *restrict block)
{
    uint32_t a = td_load_u32(block + 4), b = td_load_u32(block + 8), c = td_load_u32(block + 12);
    uint32_t words[4] = {a & 0x3F3F3F3Fu, (c & 0x0F0F0F0Fu) | (a >> 2 & 0x30303030u),
                         b & 0x3F3F3F3Fu, (c >> 4 & 0x0F0F0F0Fu) | (b >> 2 & 0x30303030u)};
    uint8_t small[16];
    float factors[16];
    memcpy(small, words, sizeof small);
    for (int i = 0; i < 16; i++)
        factors[i] = (float)small[i];

    float scale = td_load_f16(block), minimum = td_load_f16(block + 2);
    for (int g = 0; g < 8; g++) {
        scales[g] = scale * factors[g];
        offsets[g] = minimum * factors[8 + g];
    }
}

/* 16 bytes of head, 128 bytes of nibbles */
TD_UNPACKER(q4_k)
{
    td_unpack_k_head(scales, offsets, block);
    TD_UNROLL(4)
    for (int run = 0; run < 4; run++)
        td_unpack_nibbles(codes + 64 * run, block + 16 + 32 * run, 32, 0);
}

/* 16 bytes of head, 32 bytes of fifth bits, 128 bytes of nibbles */
TD_UNPACKER(q5_k)
{
    td_unpack_k_head(scales, offsets, block);
    TD_UNROLL(4)
    for (int run = 0; run < 4; run++)
        td_unpack_nibbles(codes + 64 * run, block + 48 + 32 * run, 32, 0);
    td_add_bit_planes(codes, block + 16, 16);
}

/* 128 bytes of nibbles, 64 bytes of top bit pairs, 16 int8 scales, f16 scale */
TD_UNPACKER(q6_k)
{
    float scale = td_load_f16(block + 208);
    for (int k = 0; k < 16; k++)
        scales[k] = scale * (float)(int8_t)block[192 + k];

    for (int half = 0; half < 2; half++) {
        const uint8_t *low = block + 64 * half, *top = block + 128 + 32 * half;
        int8_t *out = codes + 128 * half;
        for (int i = 0; i < 32; i++) {
            out[i] = (int8_t)(((low[i] & 15) | (top[i] << 4 & 48)) - 32);
            out[32 + i] = (int8_t)(((low[32 + i] & 15) | (top[i] << 2 & 48)) - 32);
            out[64 + i] = (int8_t)((low[i] >> 4 | (top[i] & 48)) - 32);
            out[96 + i] = (int8_t)((low[32 + i] >> 4 | (top[i] >> 2 & 48)) - 32);
        }
    }
}

/* f32 scale, 256 codes, 16 int16 sums (unused) */
TD_UNPACKER(q8_k)
{
    scales[0] = td_load_f32(block);
    memcpy(codes, block + 4, 256);
}
