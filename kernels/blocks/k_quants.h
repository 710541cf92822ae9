/* ggml's K-quants: 256 elements, whose groups have small integer scales under one f16 scale. */
#pragma once

#include "kernels/blocks/unpack.h"

/* 16 bytes of a 4-bit scale and a 4-bit minimum, 64 bytes of bit pairs, f16 scale, f16 minimum */
TD_UNPACKER(q2_k)
{
    float scale = td_load_f16(block + 80), minimum = td_load_f16(block + 82);
    TD_UNROLL(2)
    for (int k = 0; k < 16; k += 8) {
        uint64_t factors = td_load_u64(block + k);
        td_scale_by(scales + k, scale, factors & 15 * TD_EACH_BYTE);
        td_scale_by(offsets + k, minimum, factors >> 4 & 15 * TD_EACH_BYTE);
    }
    td_unpack_bit_pairs(codes, block + 16, 0);
    td_unpack_bit_pairs(codes + 128, block + 48, 0);
}

/* 32 bytes of third bits, 64 bytes of bit pairs, 16 six-bit scales in 12 bytes, f16 scale */
TD_UNPACKER(q3_k)
{
    uint64_t low = td_load_u64(block + 96), top = td_load_u32(block + 104);
    top |= top >> 2 << 32;
    TD_UNROLL(2)
    for (int half = 0; half < 2; half++) {
        uint64_t factors =
            (low >> 4 * half & 15 * TD_EACH_BYTE) | (top >> 4 * half & 3 * TD_EACH_BYTE) << 4;
        td_scale_by(scales + 8 * half, td_load_f16(block + 108), td_unbias(factors, 32));
    }
    td_unpack_bit_pairs(codes, block + 32, 4);
    td_unpack_bit_pairs(codes + 128, block + 64, 4);
    td_add_bit_planes(codes, block, 4);
}

/* The head of Q4_K and Q5_K: f16 scale, f16 minimum, then 8 + 8 six-bit factors in 12 bytes. The
 * last four of each borrow their top two bits from the bytes of the first four. */
TD_INLINE void td_unpack_k_head(float *restrict scales, float *restrict offsets,
                                const uint8_t *restrict block)
{
    uint64_t a = td_load_u32(block + 4), b = td_load_u32(block + 8), c = td_load_u32(block + 12);
    td_scale_by(scales, td_leading_f16(block, 0),
                (a & 0x3F3F3F3Fu) | ((c & 0x0F0F0F0Fu) | (a >> 2 & 0x30303030u)) << 32);
    td_scale_by(offsets, td_leading_f16(block, 1),
                (b & 0x3F3F3F3Fu) | ((c >> 4 & 0x0F0F0F0Fu) | (b >> 2 & 0x30303030u)) << 32);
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

/* 16 times the low or the high bit pair of a nibble, less 32. */
TD_TABLE int8_t td_q6_k_tops[2][16] = {
    {-32, -16, 0, 16, -32, -16, 0, 16, -32, -16, 0, 16, -32, -16, 0, 16},
    {-32, -32, -32, -32, -16, -16, -16, -16, 0, 0, 0, 0, 16, 16, 16, 16}};

/* 128 bytes of nibbles, 64 bytes of top bit pairs, 16 int8 scales, f16 scale */
TD_UNPACKER(q6_k)
{
    float scale = td_load_f16(block + 208);
    TD_UNROLL(2)
    for (int half = 0; half < 2; half++) {
        td_scale_by(scales + 8 * half, scale, td_load_u64(block + 192 + 8 * half));
        const uint8_t *low = block + 64 * half, *top = block + 128 + 32 * half;
        int8_t *out = codes + 128 * half;
        for (int i = 0; i < 32; i++) {
            out[i] = out[32 + i] = (int8_t)(top[i] & 15);
            out[64 + i] = out[96 + i] = (int8_t)(top[i] >> 4);
        }
        TD_UNROLL(4)
        for (int g = 0; g < 4; g++) {
            int8_t *run = out + 32 * g;
            td_look_up(run, 32, td_q6_k_tops[g % 2]);
            for (int i = 0; i < 32; i++)
                run[i] = (int8_t)(run[i] | (low[32 * (g % 2) + i] >> 4 * (g / 2) & 15));
        }
    }
}

/* f32 scale, 256 codes, 16 int16 sums (unused) */
TD_UNPACKER(q8_k)
{
    scales[0] = td_load_f32(block);
    TD_UNROLL(16)
    for (int at = 0; at < 256; at += 16)
        memcpy(codes + at, block + 4 + at, 16);
}
