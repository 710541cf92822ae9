/* AVX2. Only the loops that a compiler does not vectorise are written out. */
#include <immintrin.h>

#include "kernels/quant/loops.h"

TD_INLINE void look_up(float *dst, const uint8_t *src, size_t words, const float *table,
                       __m256i shifts)
{
    __m256 low = _mm256_loadu_ps(table), high = _mm256_loadu_ps(table + 8);
    TD_UNROLL(4)
    for (size_t i = 0; i < words; i++) {
        __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32((int)td_load_u32(src + 4 * i)), shifts);
        __m256 is_high = _mm256_castsi256_ps(_mm256_slli_epi32(codes, 28));
        _mm256_storeu_ps(dst + 8 * i,
                         _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, codes),
                                          _mm256_permutevar8x32_ps(high, codes), is_high));
    }
}

TD_INLINE void widen(float *dst, const uint8_t *src, size_t words, __m256i shifts)
{
    TD_UNROLL(4)
    for (size_t i = 0; i < words; i++) {
        __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32((int)td_load_u32(src + 4 * i)), shifts);
        _mm256_storeu_ps(dst + 8 * i,
                         _mm256_cvtepi32_ps(_mm256_and_si256(codes, _mm256_set1_epi32(15))));
    }
}

static void nibbles_avx2(float *restrict dst, const uint8_t *restrict src, size_t bytes,
                         const float *restrict table, bool high_first)
{
    __m256i shifts = high_first ? _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24)
                                : _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
    size_t words = bytes / 4;
    if (table)
        look_up(dst, src, words, table, shifts);
    else
        widen(dst, src, words, shifts);
    nibbles(dst + 8 * words, src + 4 * words, bytes % 4, table, high_first);
}

TD_INLINE __m128 load_two_pairs(const float *pairs, const uint8_t *index)
{
    __m128i first = _mm_loadl_epi64((const void *)(pairs + 2 * (size_t)td_load_u32(index)));
    __m128i second = _mm_loadl_epi64((const void *)(pairs + 2 * (size_t)td_load_u32(index + 4)));
    return _mm_castsi128_ps(_mm_unpacklo_epi64(first, second));
}

/* One load fetches a group's scale and zero together, which takes less than half the time of two
 * gather instructions. */
static void scale_indexed_avx2(float *restrict values, size_t count, const td_groups *groups,
                               const uint8_t *restrict index)
{
    float pairs[2 * TD_MAX_INDEXED_GROUPS];
    for (size_t g = 0; g < groups->count; g++) {
        pairs[2 * g] = groups->scales[g];
        pairs[2 * g + 1] = groups->zeros[g];
    }
    for (; count >= 8; count -= 8, values += 8, index += 32) {
        __m256 a = _mm256_set_m128(load_two_pairs(pairs, index + 16), load_two_pairs(pairs, index));
        __m256 b =
            _mm256_set_m128(load_two_pairs(pairs, index + 24), load_two_pairs(pairs, index + 8));
        __m256 centred = _mm256_sub_ps(_mm256_loadu_ps(values), _mm256_shuffle_ps(a, b, 0xDD));
        _mm256_storeu_ps(values, _mm256_mul_ps(centred, _mm256_shuffle_ps(a, b, 0x88)));
    }
    scale_indexed(values, count, groups, index);
}

/* Eight rows of four words become four rows of eight. */
TD_INLINE void transpose_8x4(uint8_t *dst, size_t dst_pitch, const uint8_t *src, size_t src_pitch)
{
    __m256i in[4];
    TD_UNROLL(4)
    for (size_t r = 0; r < 4; r++)
        in[r] = _mm256_loadu2_m128i((const void *)(src + (r + 4) * src_pitch),
                                    (const void *)(src + r * src_pitch));
    __m256i a = _mm256_unpacklo_epi32(in[0], in[1]), b = _mm256_unpacklo_epi32(in[2], in[3]);
    __m256i c = _mm256_unpackhi_epi32(in[0], in[1]), d = _mm256_unpackhi_epi32(in[2], in[3]);
    _mm256_storeu_si256((void *)dst, _mm256_unpacklo_epi64(a, b));
    _mm256_storeu_si256((void *)(dst + dst_pitch), _mm256_unpackhi_epi64(a, b));
    _mm256_storeu_si256((void *)(dst + 2 * dst_pitch), _mm256_unpacklo_epi64(c, d));
    _mm256_storeu_si256((void *)(dst + 3 * dst_pitch), _mm256_unpackhi_epi64(c, d));
}

static void transpose_avx2(uint8_t *restrict dst, size_t dst_pitch, const uint8_t *restrict src,
                           size_t src_pitch, size_t rows, size_t columns)
{
    size_t whole_rows = rows / 8 * 8, whole_columns = columns / 4 * 4;
    for (size_t c = 0; c < whole_columns; c += 4)
        for (size_t r = 0; r < whole_rows; r += 8)
            transpose_8x4(dst + c * dst_pitch + 4 * r, dst_pitch, src + r * src_pitch + 4 * c,
                          src_pitch);
    if (whole_rows < rows)
        transpose(dst + 4 * whole_rows, dst_pitch, src + whole_rows * src_pitch, src_pitch,
                  rows - whole_rows, whole_columns);
    if (whole_columns < columns)
        transpose(dst + whole_columns * dst_pitch, dst_pitch, src + 4 * whole_columns, src_pitch,
                  rows, columns - whole_columns);
}

const td_quant_loops td_quant_loops_avx2 = {
    nibbles_avx2, nibble_of_words, scale, scale_indexed_avx2, multiply, divide, transpose_avx2};
