/* An unpacker for every row of TD_BLOCK_TYPES, here or in grid_quants.h. The types are ggml's. */
#pragma once

#include "kernels/blocks/grid_quants.h"
#include "kernels/blocks/unpack.h"

/* ---- 32 elements with one f16 scale ---- */

TD_INLINE void td_add_fifth_bits(int8_t *restrict codes, const uint8_t *restrict src)
{
    td_add_bits(codes, src, 0, 16);
    td_add_bits(codes + 16, src, 2, 16);
}

/* f16 scale, 16 bytes of nibbles */
TD_UNPACKER(q4_0)
{
    scales[0] = td_leading_f16(block, 0);
    td_unpack_nibbles(codes, block + 2, 16, 8);
}

/* f16 scale, f16 minimum, 16 bytes of nibbles */
TD_UNPACKER(q4_1)
{
    scales[0] = td_leading_f16(block, 0);
    offsets[0] = -td_leading_f16(block, 1);
    td_unpack_nibbles(codes, block + 4, 16, 0);
}

/* f16 scale, 32 fifth bits, 16 bytes of nibbles */
TD_UNPACKER(q5_0)
{
    scales[0] = td_leading_f16(block, 0);
    td_unpack_nibbles(codes, block + 6, 16, 16);
    td_add_fifth_bits(codes, block + 2);
}

/* f16 scale, f16 minimum, 32 fifth bits, 16 bytes of nibbles */
TD_UNPACKER(q5_1)
{
    scales[0] = td_leading_f16(block, 0);
    offsets[0] = -td_leading_f16(block, 1);
    td_unpack_nibbles(codes, block + 8, 16, 0);
    td_add_fifth_bits(codes, block + 4);
}

/* f16 scale, 32 codes */
TD_UNPACKER(q8_0)
{
    scales[0] = td_leading_f16(block, 0);
    memcpy(codes, block + 2, 16);
    memcpy(codes + 16, block + 18, 16);
}

/* f16 scale, f16 sum (unused), 32 codes */
TD_UNPACKER(q8_1)
{
    scales[0] = td_leading_f16(block, 0);
    memcpy(codes, block + 4, 16);
    memcpy(codes + 16, block + 20, 16);
}

/* ---- K-quants: 256 elements, whose groups have small integer scales under one f16 scale ---- */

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

/* 32 bytes of third bits, 64 bytes of bit pairs, 16 six-bit scales in 12 bytes, f16 scale.
 * The 12 bytes hold the low 4 bits of each scale, and then the top 2:
 *
 *     byte j, j < 8       |        s[8 + j]       |       s[j]      |
 *     byte 8 + j, j < 4   | s[12 + j] | s[8 + j]  | s[4 + j] | s[j] | */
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

/* The head of Q4_K and Q5_K: f16 scale, f16 minimum, then 8 six-bit scales s and 8 six-bit minimums
 * m in 12 bytes. For j < 4:
 *
 *     byte j       | s[4 + j], top 2 |              s[j]              |
 *     byte 4 + j   | m[4 + j], top 2 |              m[j]              |
 *     byte 8 + j   |     m[4 + j], low 4     |     s[4 + j], low 4    | */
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

/* 128 bytes of nibbles, 64 bytes of top bit pairs, 16 int8 scales, f16 scale.
 * Each half of the block, 128 codes, has 64 bytes `low` and 32 bytes `top`. For i < 32:
 *
 *     low[i]        |      64 + i     |      i     |
 *     low[32 + i]   |      96 + i     |   32 + i   |
 *     top[i]        | 96 + i | 64 + i | 32 + i | i | */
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

/* ---- Binary, ternary and 2-bit codes, with one f16 scale ---- */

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
/* Maps a nibble that holds one bit pair, in its low or its high half, to that pair minus 1. */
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

/* Each byte b packs several codes as the digits of b / 256 in base 3. Digit d of byte i is code
 * width * d + i, and the digits 0, 1 and 2 mean -1, 0 and 1. */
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

/* ---- Nibbles that choose among 16 unevenly spaced values ---- */

TD_TABLE int8_t td_levels_iq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};

/* Twice the E2M1 values. As in ggml, and unlike the dtype F4, code 8 is +0 and not -0. */
TD_TABLE int8_t td_levels_fp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* 16 bytes give the levels of their low nibbles, then of their high ones. */
TD_INLINE void td_unpack_levels(int8_t *restrict codes, const uint8_t *restrict src,
                                const int8_t *restrict levels)
{
    td_unpack_nibbles(codes, src, 16, 0);
    td_look_up(codes, 16, levels);
    td_look_up(codes + 16, 16, levels);
}

/* f16 scale, 16 bytes of nibbles */
TD_UNPACKER(iq4_nl)
{
    scales[0] = td_leading_f16(block, 0);
    td_unpack_levels(codes, block + 2, td_levels_iq4);
}

/* f16 scale, the top bit pairs and then the low nibbles of 8 six-bit scales, 128 bytes of nibbles
 */
TD_UNPACKER(iq4_xs)
{
    uint32_t top = td_load_u16(block + 2); /* each bit pair goes into a nibble of its own */
    top = (top | top << 8) & 0x00FF00FFu;
    top = (top | top << 4) & 0x0F0F0F0Fu;
    top = (top | top << 2) & 0x33333333u;
    uint64_t factors = td_spread_nibbles(td_load_u32(block + 4)) | td_spread_nibbles(top) << 4;
    td_scale_by(scales, td_leading_f16(block, 0), td_unbias(factors, 32));
    TD_UNROLL(8)
    for (int g = 0; g < 8; g++)
        td_unpack_levels(codes + 32 * g, block + 8 + 16 * g, td_levels_iq4);
}

/* Half, because the levels are doubled. To ggml 255 is an exponent like any other, not a NaN. */
TD_INLINE float td_half_of_e8m0(uint32_t exponent)
{
    return td_float_of(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
}

/* E8M0 scale, 16 bytes of nibbles. */
TD_UNPACKER(mxfp4)
{
    scales[0] = td_half_of_e8m0(block[0]);
    td_unpack_levels(codes, block + 1, td_levels_fp4);
}

/* Ollama's first MXFP4, in which a byte holds neighbours:
 *
 *     byte i   | code 2i + 1 | code 2i | */
TD_UNPACKER(mxfp4_ollama)
{
    scales[0] = td_half_of_e8m0(block[0]);
    for (int i = 0; i < 16; i++) {
        codes[2 * i] = (int8_t)(block[1 + i] & 15);
        codes[2 * i + 1] = (int8_t)(block[1 + i] >> 4);
    }
    td_look_up(codes, 16, td_levels_fp4);
    td_look_up(codes + 16, 16, td_levels_fp4);
}

/* 4 unsigned E4M3 scales, 32 bytes of nibbles. To ggml 0x7F is zero, and 0xFF a number. */
TD_UNPACKER(nvfp4)
{
    /* Each scale is shifted into an f16, whose exponent bias is 15 and not 7, so it needs a factor
     * of 2^8. It gets 2^7, because the levels are doubled. */
    uint64_t halves = 0;
    TD_UNROLL(4)
    for (int k = 0; k < 4; k++)
        halves |= (uint64_t)(block[k] == 0x7F ? 0 : block[k] & 0x7F) << (16 * k + 7);
    TD_UNROLL(4)
    for (int k = 0; k < 4; k++)
        scales[k] = td_leading_f16((const uint8_t *)&halves, k) * 0x1p7f;

    /* Each 8 bytes hold 16 codes. Unpacking 16 bytes at once gives the four runs of 8 codes in the
     * order 0 2 1 3. */
    TD_UNROLL(2)
    for (int half = 0; half < 2; half++) {
        int8_t levels[32];
        td_unpack_levels(levels, block + 4 + 16 * half, td_levels_fp4);
        TD_UNROLL(4)
        for (int quarter = 0; quarter < 4; quarter++)
            memcpy(codes + 32 * half + 8 * quarter, levels + 16 * (quarter % 2) + 8 * (quarter / 2),
                   8);
    }
}
