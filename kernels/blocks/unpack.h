/* An unpacker turns one block into int8 codes, and a scale (and perhaps an offset) for each group
 * of them, so that element i is scales[i / group] * codes[i] - offsets[i / group].
 *
 * Unpackers are portable C, compiled into each instruction set's kernels. Their byte loops have
 * fixed lengths and no branches so that the compiler vectorises them. */
#pragma once

#include "kernels/number.h"

#define TD_UNPACKER(name)                                                            \
    TD_INLINE void td_unpack_##name(int8_t *restrict codes, float *restrict scales,  \
                                    float *restrict offsets __attribute__((unused)), \
                                    const uint8_t *restrict block)

#define TD_EACH_BYTE UINT64_C(0x0101010101010101)

/* Stores the bytes of a word as eight codes. */
TD_INLINE void td_put_codes(int8_t *codes, uint64_t word)
{
    memcpy(codes, &word, sizeof word);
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
            codes[32 * g + i] = (int8_t)(codes[32 * g + i] + (src[i] & 1 << g ? weight : 0));
}
