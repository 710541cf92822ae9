/* An unpacker turns one block into int8 codes, and a scale (and perhaps an offset) for each group
 * of them, so that element i is scales[i / group] * codes[i] - offsets[i / group]. If the first
 * scale and offset are finite, all must be: the vector kernels check no other.
 *
 * Unpackers are portable C, compiled into each instruction set's kernels. Their byte loops have
 * fixed lengths and no branches so that the compiler vectorises them. */
#pragma once

#include "kernels/blocks/steps.h"

#define TD_UNPACKER(name)                                                            \
    TD_INLINE void td_unpack_##name(int8_t *restrict codes, float *restrict scales,  \
                                    float *restrict offsets __attribute__((unused)), \
                                    const uint8_t *restrict block)

#define TD_EACH_BYTE UINT64_C(0x0101010101010101)

/* Subtracts `bias` from each byte, none of which may exceed 127. */
TD_INLINE uint64_t td_unbias(uint64_t bytes, unsigned bias)
{
    return (bytes + (128 - bias) * TD_EACH_BYTE) ^ 128 * TD_EACH_BYTE;
}

/* The eight nibbles of a word, low one first, as the bytes of a longer one. */
TD_INLINE uint64_t td_spread_nibbles(uint64_t word)
{
    word = (word | word << 16) & 0x0000FFFF0000FFFFu;
    word = (word | word << 8) & 0x00FF00FF00FF00FFu;
    return (word | word << 4) & 15 * TD_EACH_BYTE;
}

/* `width` bytes give their low nibbles, then their high ones. */
TD_INLINE void td_unpack_nibbles(int8_t *restrict codes, const uint8_t *restrict src, int width,
                                 int bias)
{
    for (int i = 0; i < width; i++) {
        codes[i] = (int8_t)((src[i] & 15) - bias);
        codes[width + i] = (int8_t)((src[i] >> 4) - bias);
    }
}

/* 32 bytes give 128 codes: all their lowest two bits, then the next two, and so on. */
TD_INLINE void td_unpack_bit_pairs(int8_t *restrict codes, const uint8_t *restrict src, int bias)
{
    for (int i = 0; i < 32; i++) {
        codes[i] = (int8_t)((src[i] & 3) - bias);
        codes[32 + i] = (int8_t)((src[i] >> 2 & 3) - bias);
        codes[64 + i] = (int8_t)((src[i] >> 4 & 3) - bias);
        codes[96 + i] = (int8_t)((src[i] >> 6) - bias);
    }
}

/* Adds `weight` to code 32 * g + i where bit g of src[i] is set, for 256 codes. */
TD_INLINE void td_add_bit_planes(int8_t *restrict codes, const uint8_t *restrict src, int weight)
{
    TD_UNROLL(8)
    for (int g = 0; g < 8; g++)
        for (int i = 0; i < 32; i++)
            codes[32 * g + i] =
                (int8_t)(codes[32 * g + i] + ((uint8_t)(src[i] | ~(1 << g)) == 0xFF ? weight : 0));
}

TD_TABLE int8_t td_byte_of_bit[16] = {0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
TD_TABLE uint8_t td_bit_in_byte[16] = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};

/* Adds `weight` to each of 16 codes whose bit is set in bytes `first` and `first + 1` of the 16 at
 * src. */
TD_INLINE void td_add_bits(int8_t *restrict codes, const uint8_t *restrict src, int first,
                           int weight)
{
    int8_t bytes[16];
    for (int i = 0; i < 16; i++)
        bytes[i] = (int8_t)(td_byte_of_bit[i] + first);
    td_look_up(bytes, 16, src);
    for (int i = 0; i < 16; i++)
        codes[i] = (int8_t)(codes[i] + ((uint8_t)bytes[i] & td_bit_in_byte[i] ? weight : 0));
}
