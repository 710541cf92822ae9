/* A shortcut for vector_blocks.h: Q6_K's codes stay in AVX-512 registers. That pays when the output
 * is f32, whose stores leave no room for those of unpacked codes. */
#pragma once

TD_INLINE bool reads_sixes(block_type type, td_target to)
{
    return type.dtype == TD_Q6_K && to == TD_TO_F32;
}

/* The 64 codes around element `at`, from the layout that td_unpack_q6_k reads. Each quarter of the
 * register gets four codes of each group, since a byte shuffle cannot leave its quarter. */
TD_INLINE __m512i load_sixes(const uint8_t *block, size_t at)
{
    v_u32 low = (v_u32)_mm512_loadu_si512(block + at / 128 * 64);
    v_u32 top = (v_u32)_mm512_broadcast_i64x4(load_256(block + 128 + at / 128 * 32));
    if (at / 64 % 2) {
        low >>= 4;
        top >>= (v_u32){0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 2, 2, 2, 2, 2, 2};
    } else {
        top <<= (v_u32){4, 4, 4, 4, 4, 4, 4, 4, 2, 2, 2, 2, 2, 2, 2, 2};
    }
    v_u32 codes = (low & 0x0F0F0F0F) | (top & 0x30303030);
    const v_u32 transposed = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return _mm512_permutexvar_epi32((__m512i)transposed,
                                    _mm512_sub_epi8((__m512i)codes, _mm512_set1_epi8(32)));
}

/* A code widens to the top byte of its lane, which keeps its sign, so the scales are 2^24 times
 * smaller. That is exact: even the least f16 stays a normal f32. Shrinking the unpacker's scales
 * instead, which it stores eight at a time, makes the kernel a fifth slower. */
TD_INLINE void scale_sixes(td_unpacked *parts, const uint8_t *block)
{
    v_f32 factors = __builtin_convertvector(load_codes((const int8_t *)block + 192), v_f32);
    _mm512_storeu_ps(parts->scales, factors * (td_load_f16(block + 208) * 0x1p-24f));
}

TD_INLINE void store_sixes(uint8_t *dst, const uint8_t *block, const td_unpacked *parts, size_t at)
{
    const v_u32 in_word = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
    __m512i codes = load_sixes(block, at);
    TD_UNROLL(2)
    for (size_t i = 0; i < STEP; i += LANES) {
        v_u32 to_top = (in_word + (uint32_t)(at + i) % 64 / 4) << 24 | 0x808080;
        v_f32 wide = _mm512_cvtepi32_ps(_mm512_shuffle_epi8(codes, (__m512i)to_top));
        _mm512_storeu_ps(dst + i * sizeof(float), wide * parts->scales[(at + i) / LANES]);
    }
}
