/* ggml's IQ1, IQ2 and IQ3 types: 256 elements under one f16 scale, stored as indices into a grid of
 * short vectors. Eight codes at a time are handled as the bytes of one 64-bit word. */
#pragma once

#include "kernels/blocks/grids.h"
#include "kernels/blocks/unpack.h"

/* 16 codes: two rows, negated where their masks are set. */
TD_INLINE void td_put_signed(int8_t *codes, const uint64_t rows[2], uint64_t mask0, uint64_t mask1)
{
    int8_t masks[16];
    td_put_words(codes, rows[0], rows[1]);
    td_put_words(masks, mask0, mask1);
    for (int i = 0; i < 16; i++)
        codes[i] = (int8_t)((codes[i] ^ masks[i]) - masks[i]);
}

/* Half h of a group of 32 codes. Each row has 7 sign bits in `word`, and an eighth that makes their
 * count even. The top of the word is the group's scale:
 *
 *     | scale: 4 | row 3: 7 | row 2: 7 | row 1: 7 | row 0: 7 | */
TD_INLINE void td_put_evenly_signed(int8_t *codes, const uint64_t rows[2], uint32_t word, int h)
{
    td_put_signed(codes, rows, td_even_masks[word >> 14 * h & 127],
                  td_even_masks[word >> (14 * h + 7) & 127]);
}

TD_TABLE uint64_t td_deltas[2] = {TD_EACH_BYTE, UINT64_MAX};

/* 16 codes: two rows of the IQ1 grid, each moved up by one, or down if its flag is 1. */
TD_INLINE void td_put_with_deltas(int8_t *codes, uint32_t index0, uint32_t index1, uint32_t down0,
                                  uint32_t down1)
{
    int8_t deltas[16];
    td_put_words(codes, td_grid_iq1[index0], td_grid_iq1[index1]);
    td_put_words(deltas, td_deltas[down0], td_deltas[down1]);
    for (int i = 0; i < 16; i++)
        codes[i] = (int8_t)(codes[i] + deltas[i]);
}

/* Eight scales: for each byte v of the word, 2v + 1 units. */
TD_INLINE void td_scale_by_odd(float *scales, float unit, uint64_t bytes)
{
    td_scale_by(scales, unit, 2 * bytes + TD_EACH_BYTE);
}

/* Sixteen scales, from the nibbles of a word. */
TD_INLINE void td_scale_by_odd_nibbles(float *scales, float unit, uint64_t nibbles)
{
    td_scale_by_odd(scales, unit, td_spread_nibbles((uint32_t)nibbles));
    td_scale_by_odd(scales + 8, unit, td_spread_nibbles(nibbles >> 32));
}

/* The top nibbles of eight bytes that lie `stride` apart, as the bytes of a word. */
TD_INLINE uint64_t td_top_nibbles(const uint8_t *src, int stride)
{
    uint64_t bytes = 0;
    TD_UNROLL(8)
    for (int g = 0; g < 8; g++)
        bytes |= (uint64_t)src[stride * g] << 8 * g;
    return bytes >> 4 & 15 * TD_EACH_BYTE;
}

/* f16 scale; for each group 4 indices, then a word of four 7-bit signs and a 4-bit scale */
TD_UNPACKER(iq2_xxs)
{
    td_scale_by_odd(scales, td_leading_f16(block, 0) / 8, td_top_nibbles(block + 9, 8));
    for (int g = 0; g < 8; g++) {
        uint32_t word = td_load_u32(block + 6 + 8 * g);
        TD_UNROLL(2)
        for (int h = 0; h < 2; h++) {
            const uint8_t *index = block + 2 + 8 * g + 2 * h;
            uint64_t rows[2] = {td_grid_iq2_xxs[index[0]], td_grid_iq2_xxs[index[1]]};
            td_put_evenly_signed(codes + 32 * g + 16 * h, rows, word, h);
        }
    }
}

/* f16 scale, 32 words of a 9-bit index and 7 signs, 16 four-bit scales */
TD_UNPACKER(iq2_xs)
{
    td_scale_by_odd_nibbles(scales, td_leading_f16(block, 0) / 8, td_load_u64(block + 66));
    for (int k = 0; k < 16; k++) {
        uint32_t first = td_load_u16(block + 2 + 4 * k), second = td_load_u16(block + 4 + 4 * k);
        uint64_t rows[2] = {td_grid_iq2_xs[first & 511], td_grid_iq2_xs[second & 511]};
        td_put_signed(codes + 16 * k, rows, td_even_masks[first >> 9], td_even_masks[second >> 9]);
    }
}

/* f16 scale, 32 indices, 32 bytes of signs, the indices' top bit pairs, 16 four-bit scales */
TD_UNPACKER(iq2_s)
{
    td_scale_by_odd_nibbles(scales, td_leading_f16(block, 0) / 8, td_load_u64(block + 74));
    for (int g = 0; g < 8; g++) {
        TD_UNROLL(2)
        for (int h = 0; h < 2; h++) {
            const uint8_t *index = block + 2 + 4 * g + 2 * h, *signs = index + 32;
            uint32_t top = (uint32_t)block[66 + g] << (8 - 4 * h);
            uint64_t rows[2] = {td_grid_iq2_s[index[0] | (top & 0x300)],
                                td_grid_iq2_s[index[1] | (top >> 2 & 0x300)]};
            td_put_signed(codes + 32 * g + 16 * h, rows, td_bit_masks[signs[0]],
                          td_bit_masks[signs[1]]);
        }
    }
}

/* Two of IQ3's short rows as one. Bits 0 and 1 of `top` are the ninth bits of their indices. */
TD_INLINE uint64_t td_iq3_rows(const uint32_t *grid, const uint8_t *index, uint32_t top)
{
    return grid[index[0] | (top << 8 & 256)] | (uint64_t)grid[index[1] | (top << 7 & 256)] << 32;
}

/* f16 scale, 64 indices, for each group a word of four 7-bit signs and a 4-bit scale */
TD_UNPACKER(iq3_xxs)
{
    td_scale_by_odd(scales, td_leading_f16(block, 0) / 4, td_top_nibbles(block + 69, 4));
    for (int g = 0; g < 8; g++) {
        uint32_t word = td_load_u32(block + 66 + 4 * g);
        TD_UNROLL(2)
        for (int h = 0; h < 2; h++) {
            const uint8_t *index = block + 2 + 8 * g + 4 * h;
            uint64_t rows[2] = {td_iq3_rows(td_grid_iq3_xxs, index, 0),
                                td_iq3_rows(td_grid_iq3_xxs, index + 2, 0)};
            td_put_evenly_signed(codes + 32 * g + 16 * h, rows, word, h);
        }
    }
}

/* f16 scale, 64 indices, their 64 top bits, 32 bytes of signs, 8 four-bit scales */
TD_UNPACKER(iq3_s)
{
    td_scale_by_odd(scales, td_leading_f16(block, 0), td_spread_nibbles(td_load_u32(block + 106)));
    for (int g = 0; g < 8; g++) {
        TD_UNROLL(2)
        for (int h = 0; h < 2; h++) {
            const uint8_t *index = block + 2 + 8 * g + 4 * h, *signs = block + 74 + 4 * g + 2 * h;
            uint32_t top = (uint32_t)block[66 + g] >> 4 * h;
            uint64_t rows[2] = {td_iq3_rows(td_grid_iq3_s, index, top),
                                td_iq3_rows(td_grid_iq3_s, index + 2, top >> 2)};
            td_put_signed(codes + 32 * g + 16 * h, rows, td_bit_masks[signs[0]],
                          td_bit_masks[signs[1]]);
        }
    }
}

/* f16 scale, 32 low bytes of indices, and for each group a 16-bit word with its scale and the top
 * bits of its four indices:
 *
 *     | sign of delta: 1 | scale: 3 | index 3: 3 | index 2: 3 | index 1: 3 | index 0: 3 | */
TD_UNPACKER(iq1_s)
{
    td_scale_by_odd(scales, td_leading_f16(block, 0) / 8,
                    td_top_nibbles(block + 35, 2) & 7 * TD_EACH_BYTE);
    for (int g = 0; g < 8; g++) {
        uint32_t word = td_load_u16(block + 34 + 2 * g);
        TD_UNROLL(2)
        for (int h = 0; h < 2; h++) {
            const uint8_t *index = block + 2 + 4 * g + 2 * h;
            uint32_t top = word << (8 - 6 * h);
            td_put_with_deltas(codes + 32 * g + 16 * h, index[0] | (top & 0x700),
                               index[1] | (top >> 3 & 0x700), word >> 15, word >> 15);
        }
    }
}

/* 32 low bytes of indices, 16 bytes with their top bits, and four 16-bit words of scales:
 *
 *     byte k   | sign of delta: 1 | index 2k + 1: 3 | sign of delta: 1 | index 2k: 3 |
 *     word k   | nibble k of the f16 scale: 4 | s[4k + 3]: 3 | ... | s[4k]: 3 | */
TD_UNPACKER(iq1_m)
{
    uint64_t words = td_load_u64(block + 48);
    uint64_t half = (words >> 12 & 0x000F) | (words >> 24 & 0x00F0) | (words >> 36 & 0x0F00) |
                    (words >> 48 & 0xF000);
    /* Each 3-bit scale goes into a nibble of its own. */
    uint64_t nibbles = (words & 0x003F003F003F003Fu) | (words << 2 & 0x3F003F003F003F00u);
    nibbles = (nibbles & 0x07 * TD_EACH_BYTE) | (nibbles << 1 & 0x70 * TD_EACH_BYTE);
    td_scale_by_odd_nibbles(scales, td_f16_to_f32((uint16_t)half) / 8, nibbles);
    for (int k = 0; k < 16; k++) {
        uint32_t top = block[32 + k];
        td_put_with_deltas(codes + 16 * k, block[2 * k] | (top << 8 & 0x700),
                           block[2 * k + 1] | (top << 4 & 0x700), top >> 3 & 1, top >> 7);
    }
}
