/* ggml's IQ1, IQ2 and IQ3 types: 256 elements under one f16 scale, stored as indices into a grid of
 * short vectors. Eight codes at a time are handled as the bytes of one 64-bit word. */
#pragma once

#include "kernels/blocks/grids.h"
#include "kernels/blocks/unpack.h"

/* Negates the bytes that the mask covers. No grid holds a zero, so nothing carries between them. */
TD_INLINE uint64_t td_with_signs(uint64_t row, uint64_t mask)
{
    return (row ^ mask) + (mask & TD_EACH_BYTE);
}

/* Makes a row of td_grid_iq1 into codes one above it, or one below. */
TD_INLINE uint64_t td_nudged(uint64_t row, bool down)
{
    return (row + TD_EACH_BYTE - 2 * TD_EACH_BYTE * down) ^ 0x80 * TD_EACH_BYTE;
}

TD_INLINE float td_odd(uint32_t value)
{
    return (float)(int32_t)(2 * value + 1);
}

/* Each of `count` nibbles, low one first, stands for an odd multiple of the unit. */
TD_INLINE void td_unpack_odd_scales(float *restrict scales, const uint8_t *restrict src, int count,
                                    float unit)
{
    for (int k = 0; k < count; k += 8) {
        uint32_t nibbles = td_load_u32(src + k / 2);
        for (int i = 0; i < 8; i++)
            scales[k + i] = unit * td_odd(nibbles >> 4 * i & 15);
    }
}

/* f16 scale; for each group 4 indices, then a word of four 7-bit signs and a 4-bit scale */
TD_UNPACKER(iq2_xxs)
{
    float unit = td_load_f16(block) / 8;
    for (int g = 0; g < 8; g++) {
        uint32_t word = td_load_u32(block + 6 + 8 * g);
        scales[g] = unit * td_odd(word >> 28);
        TD_UNROLL(4)
        for (int l = 0; l < 4; l++)
            td_put_codes(codes + 32 * g + 8 * l,
                         td_with_signs(td_grid_iq2_xxs[block[2 + 8 * g + l]],
                                       td_even_masks[word >> 7 * l & 127]));
    }
}

/* f16 scale, 32 words of a 9-bit index and 7 signs, 16 four-bit scales */
TD_UNPACKER(iq2_xs)
{
    td_unpack_odd_scales(scales, block + 66, 16, td_load_f16(block) / 8);
    TD_UNROLL(4)
    for (int t = 0; t < 32; t++) {
        uint16_t word = td_load_u16(block + 2 + 2 * t);
        td_put_codes(codes + 8 * t,
                     td_with_signs(td_grid_iq2_xs[word & 511], td_even_masks[word >> 9]));
    }
}

/* f16 scale, 32 indices, 32 bytes of signs, the indices' top bit pairs, 16 four-bit scales */
TD_UNPACKER(iq2_s)
{
    td_unpack_odd_scales(scales, block + 74, 16, td_load_f16(block) / 8);
    for (int g = 0; g < 8; g++) {
        TD_UNROLL(4)
        for (int l = 0; l < 4; l++) {
            int t = 4 * g + l, index = block[2 + t] | (block[66 + g] << (8 - 2 * l) & 0x300);
            td_put_codes(codes + 8 * t,
                         td_with_signs(td_grid_iq2_s[index], td_bit_masks[block[34 + t]]));
        }
    }
}

/* f16 scale, 64 indices, for each group a word of four 7-bit signs and a 4-bit scale */
TD_UNPACKER(iq3_xxs)
{
    float unit = td_load_f16(block) / 4;
    for (int g = 0; g < 8; g++) {
        uint32_t word = td_load_u32(block + 66 + 4 * g);
        scales[g] = unit * td_odd(word >> 28);
        TD_UNROLL(4)
        for (int l = 0; l < 4; l++) {
            const uint8_t *pair = block + 2 + 8 * g + 2 * l;
            uint64_t row = td_grid_iq3_xxs[pair[0]] | (uint64_t)td_grid_iq3_xxs[pair[1]] << 32;
            td_put_codes(codes + 32 * g + 8 * l,
                         td_with_signs(row, td_even_masks[word >> 7 * l & 127]));
        }
    }
}

/* f16 scale, 64 indices, their 64 top bits, 32 bytes of signs, 8 four-bit scales */
TD_UNPACKER(iq3_s)
{
    td_unpack_odd_scales(scales, block + 106, 8, td_load_f16(block));
    for (int g = 0; g < 8; g++) {
        TD_UNROLL(4)
        for (int l = 0; l < 4; l++) {
            int t = 4 * g + l, top = block[66 + g] << (8 - 2 * l);
            uint64_t first = td_grid_iq3_s[block[2 + 2 * t] | (top & 256)];
            uint64_t second = td_grid_iq3_s[block[3 + 2 * t] | (top >> 1 & 256)];
            td_put_codes(codes + 8 * t,
                         td_with_signs(first | second << 32, td_bit_masks[block[74 + t]]));
        }
    }
}

/* f16 scale, 32 indices; for each group a word of 4 x 3 more index bits, a 3-bit scale, a nudge */
TD_UNPACKER(iq1_s)
{
    float unit = td_load_f16(block) / 8;
    for (int g = 0; g < 8; g++) {
        uint32_t word = td_load_u16(block + 34 + 2 * g);
        scales[g] = unit * td_odd(word >> 12 & 7);
        TD_UNROLL(4)
        for (int l = 0; l < 4; l++) {
            uint32_t index = block[2 + 4 * g + l] | (word >> 3 * l & 7) << 8;
            td_put_codes(codes + 32 * g + 8 * l, td_nudged(td_grid_iq1[index], word >> 15));
        }
    }
}

/* 32 indices; for each a nibble of 3 more bits and a nudge; 4 words of four 3-bit scales and a
 * quarter of the f16 scale */
TD_UNPACKER(iq1_m)
{
    uint64_t words = td_load_u64(block + 48);
    float unit = td_f16_to_f32((uint16_t)((words >> 12 & 0x000F) | (words >> 24 & 0x00F0) |
                                          (words >> 36 & 0x0F00) | (words >> 48 & 0xF000))) /
                 8;
    for (int k = 0; k < 16; k++) {
        scales[k] = unit * td_odd(words >> (16 * (k / 4) + 3 * (k % 4)) & 7);
        TD_UNROLL(2)
        for (int half = 0; half < 2; half++) {
            int t = 2 * k + half, nibble = block[32 + k] >> 4 * half;
            td_put_codes(codes + 8 * t,
                         td_nudged(td_grid_iq1[block[t] | (nibble & 7) << 8], nibble & 8));
        }
    }
}
