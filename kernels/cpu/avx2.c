/* AVX2 with F16C and FMA. vector.h says what each primitive does. */
#include <immintrin.h>

#define LANES 8
#include "kernels/cpu/lanes.h"

TD_INLINE v_i32 load_codes(const int8_t *src)
{
    return (v_i32)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i_u *)src));
}

TD_INLINE v_u16 load_high_bytes(const uint8_t *src)
{
    return (v_u16)_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i_u *)src)) << 8;
}

TD_INLINE v_f32 load_bf16(const uint8_t *src)
{
    return (v_f32)((v_u32)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i_u *)src)) << 16);
}

TD_INLINE v_f32 load_f16(const uint8_t *src)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)src));
}

TD_INLINE v_pair widen_f16(v_u16 bits)
{
    return (v_pair){_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)bits)),
                    _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)bits, 1))};
}

TD_INLINE v_f32 multiply_add(float factor, v_f32 values, v_f32 sums)
{
    return _mm256_fmadd_ps(_mm256_set1_ps(factor), values, sums);
}

TD_INLINE bool has_nan(v_f32 values)
{
    return _mm256_movemask_ps(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

TD_INLINE v_f32 with_one_nan(v_f32 values)
{
    return _mm256_blendv_ps(values, (v_f32)_mm256_set1_epi32(TD_NAN_F32),
                            _mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

TD_INLINE __m128i narrow_f16(v_f32 values)
{
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}

TD_INLINE void store_f16(uint8_t *dst, v_f32 values)
{
    _mm_storeu_si128((__m128i_u *)dst, narrow_f16(values));
}

TD_INLINE v_u16 high_halves(v_u32 low, v_u32 high)
{
    __m256i packed = _mm256_packus_epi32((__m256i)(low >> 16), (__m256i)(high >> 16));
    return (v_u16)_mm256_permute4x64_epi64(packed, 0xD8);
}

#include "kernels/cpu/vector.h"

void td_kernels_use_avx2(td_kernels *kernels)
{
    use_vector_kernels(kernels, TD_ISA_AVX2);
}
