/* AVX-512 F, BW, DQ and VL. vector.h says what each primitive does.
 *
 * The BF16 extension is not used, because its conversions flush subnormals to zero. */
#include <immintrin.h>

#define LANES 16
#include "kernels/cpu/lanes.h"

TD_INLINE v_i32 load_codes(const int8_t *src)
{
    return (v_i32)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i_u *)src));
}

TD_INLINE __m256i load_256(const uint8_t *src)
{
    return _mm256_loadu_si256((const __m256i_u *)src);
}

TD_INLINE v_u16 load_high_bytes(const uint8_t *src)
{
    return (v_u16)_mm512_cvtepu8_epi16(load_256(src)) << 8;
}

TD_INLINE v_f32 load_bf16(const uint8_t *src)
{
    return (v_f32)((v_u32)_mm512_cvtepu16_epi32(load_256(src)) << 16);
}

TD_INLINE v_f32 load_f16(const uint8_t *src)
{
    return _mm512_cvtph_ps(load_256(src));
}

TD_INLINE v_pair widen_f16(v_u16 bits)
{
    return (v_pair){_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)bits)),
                    _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)bits, 1))};
}

TD_INLINE v_f32 multiply_add(float factor, v_f32 values, v_f32 sums)
{
    return _mm512_fmadd_ps(_mm512_set1_ps(factor), values, sums);
}

TD_INLINE bool has_nan(v_f32 values)
{
    return _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q);
}

TD_INLINE v_f32 with_one_nan(v_f32 values)
{
    return _mm512_mask_mov_ps(values, _mm512_cmp_ps_mask(values, values, _CMP_UNORD_Q),
                              (v_f32)_mm512_set1_epi32(TD_NAN_F32));
}

TD_INLINE __m256i narrow_f16(v_f32 values)
{
    return _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT);
}

TD_INLINE void store_f16(uint8_t *dst, v_f32 values)
{
    _mm256_storeu_si256((__m256i_u *)dst, narrow_f16(values));
}

TD_INLINE v_u16 high_halves(v_u32 low, v_u32 high)
{
    const v_u16 odd = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
                       33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
    return (v_u16)_mm512_permutex2var_epi16((__m512i)low, (__m512i)odd, (__m512i)high);
}

#include "kernels/cpu/vector.h"

void td_kernels_use_avx512(td_kernels *kernels)
{
    use_vector_kernels(kernels, TD_ISA_AVX512);
}
