/* A shortcut for vector_blocks.h: one AVX-512 register holds all the values of a group. */
#pragma once

#include "kernels/cpu/nibbles.h"

TD_INLINE bool reads_nibbles(block_type type, td_target to)
{
    (void)to;
    return nibble_types[type.dtype].width;
}

/* Stores the group that starts at element `at`. */
TD_INLINE void store_nibbles(uint8_t *dst, const uint8_t *block, const td_unpacked *parts,
                             size_t at, block_type type, td_target to)
{
    size_t width = nibble_types[type.dtype].width;
    const uint8_t *run = block + type.bytes - type.elements / 2 + at / (2 * width) * width;
    v_f32 values = dequantize(nibble_types[type.dtype].levels, parts, at, type);

    if (to == TD_TO_F32) {
        TD_UNROLL(2)
        for (size_t i = 0; i < STEP; i += LANES) {
            v_i32 nibbles =
                load_codes((const int8_t *)run + i % width) >> (int)((at + i) / width % 2 * 4);
            _mm512_storeu_ps(dst + i * sizeof(float),
                             _mm512_permutexvar_ps((__m512i)nibbles, values));
        }
        return;
    }

    /* A permutation of halves reads five bits of each index, so the values are listed twice. */
    __m512i twice = to == TD_TO_F16
                        ? _mm512_broadcast_i64x4(narrow_f16(values))
                        : (__m512i)high_halves(round_to_bf16(values), round_to_bf16(values));
    __m256i bytes =
        width == 32 ? load_256(run) : _mm256_broadcastsi128_si256(*(const __m128i_u *)run);
    v_u32 nibbles = (v_u32)_mm512_cvtepu8_epi16(bytes);
    if (width == 16)
        nibbles >>= (v_u32){0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4};
    else if (at / width % 2)
        nibbles >>= 4;
    _mm512_storeu_si512(dst, _mm512_permutexvar_epi16((__m512i)nibbles, twice));
}
