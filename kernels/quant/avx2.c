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

/* 32 codes, a byte each. Unpacking works within the halves of a register, so they are in the order
 * 0 to 7, 16 to 23 | 8 to 15, 24 to 31. */
TD_INLINE __m256i codes_of_nibbles(const uint8_t *src, bool high_first)
{
    __m256i bytes = _mm256_cvtepu8_epi16(
        _mm_shuffle_epi32(_mm_loadu_si128((const void *)src), _MM_SHUFFLE(3, 1, 2, 0)));
    __m256i pairs = high_first ? _mm256_srli_epi16(bytes, 4) | _mm256_slli_epi16(bytes, 8)
                               : bytes | _mm256_slli_epi16(bytes, 4);
    return pairs & _mm256_set1_epi8(15);
}

TD_INLINE __m256i codes_of_words(const uint8_t *src, unsigned shift)
{
    __m256i codes[4];
    TD_UNROLL(4)
    for (size_t i = 0; i < 4; i++)
        codes[i] = _mm256_srlv_epi32(_mm256_loadu_si256((const void *)(src + 32 * i)),
                                     _mm256_set1_epi32((int)shift)) &
                   _mm256_set1_epi32(15);
    __m256i fours = _mm256_packus_epi16(_mm256_packus_epi32(codes[0], codes[1]),
                                        _mm256_packus_epi32(codes[2], codes[3]));
    return _mm256_permutevar8x32_epi32(fours, _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7));
}

typedef enum code_order { LOW_FIRST, HIGH_FIRST, IN_WORDS } code_order;

/* A byte shuffle is a look-up in a table of 16, so each value's two bytes are found separately. */
TD_INLINE void look_up_codes(uint8_t *dst, const uint8_t *src, size_t count,
                             const td_code_tables *tables, code_order order, unsigned shift)
{
    const __m256i split = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    const uint8_t *table = tables->values;
    size_t span = tables->span;
    for (size_t at = 0, run = tables->head; at < count; table += TABLE_BYTES, run = span) {
        __m256i halves = _mm256_shuffle_epi8(_mm256_loadu_si256((const void *)table), split);
        __m256i lows = _mm256_permute4x64_epi64(halves, _MM_SHUFFLE(2, 0, 2, 0));
        __m256i highs = _mm256_permute4x64_epi64(halves, _MM_SHUFFLE(3, 1, 3, 1));
        for (size_t end = run < count - at ? at + run : count; at < end; at += TD_LOOK_UP_STEP) {
            __m256i codes = order == IN_WORDS ? codes_of_words(src + 4 * at, shift)
                                              : codes_of_nibbles(src + at / 2, order == HIGH_FIRST);
            __m256i low = _mm256_shuffle_epi8(lows, codes),
                    high = _mm256_shuffle_epi8(highs, codes);
            _mm256_storeu_si256((void *)(dst + 2 * at), _mm256_unpacklo_epi8(low, high));
            _mm256_storeu_si256((void *)(dst + 2 * at + 32), _mm256_unpackhi_epi8(low, high));
        }
    }
}

static void look_up_nibbles(uint8_t *restrict dst, const uint8_t *restrict src, size_t count,
                            const td_code_tables *tables, bool high_first)
{
    if (high_first)
        look_up_codes(dst, src, count, tables, HIGH_FIRST, 0);
    else
        look_up_codes(dst, src, count, tables, LOW_FIRST, 0);
}

static void look_up_words(uint8_t *restrict dst, const uint8_t *restrict src, size_t count,
                          const td_code_tables *tables, unsigned shift)
{
    look_up_codes(dst, src, count, tables, IN_WORDS, shift);
}

const td_quant_loops td_quant_loops_avx2 = {nibbles_avx2,       nibble_of_words, scale,
                                            scale_indexed_avx2, multiply,        divide,
                                            transpose_avx2,     look_up_nibbles, look_up_words};
