/* A shortcut for vector_blocks.h: byte shuffles choose the two halves of each 16-bit value. */
#pragma once

#include "kernels/cpu/nibbles.h"

TD_INLINE bool reads_nibbles(block_type type, td_target to)
{
    return nibble_types[type.dtype].width && to != TD_TO_F32;
}

/* The group's codes 0-7 and 16-23, then 8-15 and 24-31, which interleaving puts back in order. */
TD_INLINE __m256i load_nibbles(const uint8_t *block, size_t at, block_type type)
{
    size_t width = nibble_types[type.dtype].width;
    const uint8_t *run = block + type.bytes - type.elements / 2 + at / (2 * width) * width;
    __m256i bytes;
    if (width == 16) {
        bytes = _mm256_broadcastsi128_si256(*(const __m128i_u *)run);
        bytes = (__m256i)_mm256_permute_pd((__m256d)bytes, 0xC);
        bytes = _mm256_srlv_epi64(bytes, _mm256_setr_epi64x(0, 4, 0, 4));
    } else {
        bytes = _mm256_permute4x64_epi64(*(const __m256i_u *)run, 0xD8);
        bytes = _mm256_srli_epi64(bytes, (int)(at / width % 2 * 4));
    }
    return bytes & _mm256_set1_epi8(15);
}

/* Stores the whole group at its first step, and nothing at its second. */
TD_INLINE void store_nibbles(uint8_t *dst, const uint8_t *block, const td_unpacked *parts,
                             size_t at, block_type type, td_target to)
{
    if (at % type.group)
        return;
    const int8_t *levels = nibble_types[type.dtype].levels;
    v_f32 low = {0}, high = {0}; /* constants, once the loop is unrolled */
    TD_UNROLL(8)
    for (size_t i = 0; i < LANES; i++) {
        low[i] = levels[i];
        high[i] = levels[LANES + i];
    }
    low = scale(low, parts, at, type);
    high = scale(high, parts, at, type);
    __m256i values = to == TD_TO_F16
                         ? _mm256_set_m128i(narrow_f16(high), narrow_f16(low))
                         : (__m256i)high_halves(round_to_bf16(low), round_to_bf16(high));

    const __m128i apart = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
    __m256i halves = _mm256_shuffle_epi8(values, _mm256_set_m128i(apart, apart));
    __m256i nibbles = load_nibbles(block, at, type);
    __m256i first = _mm256_shuffle_epi8(_mm256_permute4x64_epi64(halves, 0x88), nibbles);
    __m256i second = _mm256_shuffle_epi8(_mm256_permute4x64_epi64(halves, 0xDD), nibbles);
    _mm256_storeu_si256((__m256i_u *)dst, _mm256_unpacklo_epi8(first, second));
    _mm256_storeu_si256((__m256i_u *)dst + 1, _mm256_unpackhi_epi8(first, second));
}
