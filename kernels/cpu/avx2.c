/* AVX2 with F16C and FMA, sixteen elements a step. */
#include <immintrin.h>

#include "kernels/cpu/tile.h"

TD_INLINE __m128i load128(const void *src)
{
    return _mm_loadu_si128((const __m128i_u *)src);
}

/* Rounds to nearest even in integers; the result is in the low half of each lane. */
TD_INLINE __m256i round_to_bf16(__m256 values)
{
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
    return _mm256_srli_epi32(bits, 16);
}

TD_INLINE void store8_f64(uint8_t *dst, __m256 values)
{
    _mm256_storeu_pd((void *)dst, _mm256_cvtps_pd(_mm256_castps256_ps128(values)));
    _mm256_storeu_pd((void *)(dst + 32), _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1)));
}

/* Any NaN among the values must be TD_NAN_F32, which each target's conversion maps to its own. */
TD_INLINE void store16(uint8_t *dst, __m256 low, __m256 high, td_target to)
{
    if (to == TD_TO_F32) {
        _mm256_storeu_ps((void *)dst, low);
        _mm256_storeu_ps((void *)(dst + 32), high);
    } else if (to == TD_TO_F16) {
        _mm_storeu_si128((void *)dst, _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
        _mm_storeu_si128((void *)(dst + 16), _mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT));
    } else if (to == TD_TO_BF16) {
        __m256i packed = _mm256_packus_epi32(round_to_bf16(low), round_to_bf16(high));
        _mm256_storeu_si256((void *)dst, _mm256_permute4x64_epi64(packed, 0xD8));
    } else {
        store8_f64(dst, low);
        store8_f64(dst + 64, high);
    }
}

TD_INLINE __m256 dequantize8(const int8_t *codes, __m256 scale, __m256 offset, bool has_offset)
{
    __m256 values = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)codes)));
    /* The product is exact in every type with offsets, so fusing changes no bit. */
    return has_offset ? _mm256_fmsub_ps(values, scale, offset) : _mm256_mul_ps(values, scale);
}

TD_INLINE void store_tile(uint8_t *restrict dst, const td_tile *restrict tile, size_t group,
                          bool has_offsets, td_target to)
{
    if (!td_tile_is_finite(tile, group, has_offsets)) {
        td_store_tile_c(dst, tile, TD_TILE, group, has_offsets, to);
        return;
    }
#pragma GCC unroll 16
    for (size_t at = 0; at < TD_TILE; at += 16) {
        __m256 scale = _mm256_broadcast_ss(&tile->scales[at / group]);
        __m256 offset = has_offsets ? _mm256_broadcast_ss(&tile->offsets[at / group]) : scale;
        store16(dst + at * TD_TARGET_BYTES(to),
                dequantize8(tile->codes + at, scale, offset, has_offsets),
                dequantize8(tile->codes + at + 8, scale, offset, has_offsets), to);
    }
}

TD_BLOCK_TYPES(TD_DEFINE_BLOCK_KERNELS)

TD_INLINE __m256 load8_f32(const uint8_t *src)
{
    return _mm256_loadu_ps((const void *)src);
}

TD_INLINE __m256 load8_f16(const uint8_t *src)
{
    return _mm256_cvtph_ps(load128(src));
}

TD_INLINE __m256 load8_bf16(const uint8_t *src)
{
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(src)), 16));
}

TD_INLINE __m256 with_one_nan(__m256 values)
{
    __m256 nan = _mm256_castsi256_ps(_mm256_set1_epi32(TD_NAN_F32));
    return _mm256_blendv_ps(values, nan, _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

#define FLOAT_TYPES(X) X(F32, f32, 4) X(F16, f16, 2) X(BF16, bf16, 2)

#define DEFINE_FLOAT_KERNELS(ID, name, bytes)                                                     \
    TD_INLINE void convert_##name(uint8_t *restrict dst, const uint8_t *restrict src, size_t n,   \
                                  td_target to)                                                   \
    {                                                                                             \
        size_t i = 0;                                                                             \
        for (; i + 16 <= n; i += 16)                                                              \
            store16(dst + i * TD_TARGET_BYTES(to), with_one_nan(load8_##name(src + i * (bytes))), \
                    with_one_nan(load8_##name(src + (i + 8) * (bytes))), to);                     \
        for (; i < n; i++)                                                                        \
            td_write_float(dst + i * TD_TARGET_BYTES(to), td_read_##name(src + i * (bytes)), to); \
    }                                                                                             \
    TD_DEFINE_FLOAT_KERNELS(name)

FLOAT_TYPES(DEFINE_FLOAT_KERNELS)

void td_kernels_use_avx2(td_kernels *kernels)
{
    kernels->isa = TD_ISA_AVX2;
    FLOAT_TYPES(TD_USE_FLOAT_KERNELS)
    TD_BLOCK_TYPES(TD_USE_FLOAT_KERNELS)
}
