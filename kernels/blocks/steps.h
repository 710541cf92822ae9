/* The steps of unpacking for which compilers do not find the instructions by themselves. */
#pragma once

#include "kernels/number.h"

/* One of the four f16 at the start of a block. Widening four at once saves moving one into place.
 */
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

/* Stores two words as 16 bytes. Loading them together is slow unless they were stored together. */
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
