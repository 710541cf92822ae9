/* An unpacker splits one block into int8 codes, and a scale (and perhaps an offset) for each group
 * of them, so that element i is scales[i / group] * codes[i] - offsets[i / group]. If the first
 * scale and offset are finite, all must be, because the vector kernels check only those.
 *
 * Unpackers are portable C, compiled into each instruction set's kernels. Their byte loops have
 * fixed lengths and no branches so that the compiler vectorises them.
 *
 * Drawings show a byte or a little-endian word with its highest bit on the left. */
#pragma once

#include "kernels/number.h"

/* ---- Steps for which compilers do not find the instructions by themselves ---- */

/* One of the four f16 at the start of a block. Converting all four is faster than isolating one. */
TD_INLINE float td_leading_f16(const uint8_t *block, int which)
{
#if defined(TD_USE_AVX2)
    return _mm_cvtph_ps(_mm_loadl_epi64((const __m128i_u *)block))[which];
#else
    return td_load_f16(block + 2 * which);
#endif
}

/* Replaces 16 or 32 indices by the bytes that they choose from a table of 16. */
TD_INLINE void td_look_up(int8_t *restrict indices, int count, const void *restrict table)
{
#if defined(TD_USE_AVX2)
    __m128i bytes = *(const __m128i_u *)table;
    if (count == 16)
        *(__m128i_u *)indices = _mm_shuffle_epi8(bytes, *(__m128i_u *)indices);
    else
        *(__m256i_u *)indices =
            _mm256_shuffle_epi8(_mm256_set_m128i(bytes, bytes), *(__m256i_u *)indices);
#elif defined(TD_USE_NEON)
    TD_UNROLL(2)
    for (int i = 0; i < count; i += 16)
        vst1q_s8(indices + i,
                 vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s8(vld1q_s8(indices + i))));
#else
    for (int i = 0; i < count; i++)
        indices[i] = ((const int8_t *)table)[indices[i]];
#endif
}

/* Stores two words as 16 bytes. A 16-byte load would stall after two separate 8-byte stores. */
TD_INLINE void td_put_words(int8_t *bytes, uint64_t first, uint64_t second)
{
#if defined(TD_USE_AVX2)
    *(__m128i_u *)bytes = _mm_set_epi64x((int64_t)second, (int64_t)first);
#else
    memcpy(bytes, &first, sizeof first);
    memcpy(bytes + sizeof first, &second, sizeof second);
#endif
}

/* Eight scales: the unit times each signed byte of `factors`. */
TD_INLINE void td_scale_by(float *scales, float unit, uint64_t factors)
{
#if defined(TD_USE_AVX2)
    __m256i wide = _mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)factors));
    _mm256_storeu_ps(scales, unit * _mm256_cvtepi32_ps(wide));
#elif defined(TD_USE_NEON)
    int16x8_t wide = vmovl_s8(vcreate_s8(factors));
    vst1q_f32(scales, unit * vcvtq_f32_s32(vmovl_s16(vget_low_s16(wide))));
    vst1q_f32(scales + 4, unit * vcvtq_f32_s32(vmovl_high_s16(wide)));
#else
    for (int i = 0; i < 8; i++)
        scales[i] = unit * (float)(int8_t)(factors >> 8 * i);
#endif
}

/* ---- Steps in plain C ---- */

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

/* `width` bytes hold 2 * width codes, from which `bias` is subtracted:
 *
 *     byte i   | code width + i | code i | */
TD_INLINE void td_unpack_nibbles(int8_t *restrict codes, const uint8_t *restrict src, int width,
                                 int bias)
{
    for (int i = 0; i < width; i++) {
        codes[i] = (int8_t)((src[i] & 15) - bias);
        codes[width + i] = (int8_t)((src[i] >> 4) - bias);
    }
}

/* 32 bytes hold 128 codes, from which `bias` is subtracted:
 *
 *     byte i   | code 96 + i | code 64 + i | code 32 + i | code i | */
TD_INLINE void td_unpack_bit_pairs(int8_t *restrict codes, const uint8_t *restrict src, int bias)
{
    for (int i = 0; i < 32; i++) {
        codes[i] = (int8_t)((src[i] & 3) - bias);
        codes[32 + i] = (int8_t)((src[i] >> 2 & 3) - bias);
        codes[64 + i] = (int8_t)((src[i] >> 4 & 3) - bias);
        codes[96 + i] = (int8_t)((src[i] >> 6) - bias);
    }
}

/* 32 bytes hold one more bit of 256 codes. Adds `weight` to each code whose bit is set:
 *
 *     byte i   | 224 + i | 192 + i | 160 + i | 128 + i | 96 + i | 64 + i | 32 + i | i | */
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

/* Adds `weight` to code i, of 16, if bit i of the 16-bit word at src + first is set. All of src[0]
 * to src[15] must be readable. */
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
