/* Faster ways with some block types on x86, which skip the unpacked codes. vector.h includes this
 * part way through, after the definitions that it uses. */
#pragma once

#if LANES >= 8

/* A group of 4-bit codes can have only 16 values. Those are scaled and narrowed once, and each code
 * then selects one with a shuffle. */

static const int8_t plain_levels[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
static const int8_t centred_levels[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};

/* Types with groups of 32 whose blocks end in nibbles, laid out as by td_unpack_nibbles. */
static const struct {
    size_t width;
    const int8_t *levels;
} nibble_types[TD_DTYPE_COUNT] = {
    [TD_Q4_0] = {16, centred_levels},  [TD_Q4_1] = {16, plain_levels},
    [TD_Q4_K] = {32, plain_levels},    [TD_IQ4_NL] = {16, td_levels_iq4},
    [TD_IQ4_XS] = {16, td_levels_iq4}, [TD_MXFP4] = {16, td_levels_fp4},
};

#endif
#if LANES == 8

/* ---- Nibbles in AVX2: byte shuffles choose the two halves of each 16-bit value ---- */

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

/* A group is two steps long. The first call stores all of it, and the second does nothing. */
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

#elif LANES == 16

/* ---- Nibbles in AVX-512: one register holds all the values of a group ---- */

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

    /* vpermw reads five bits of each index, and the fifth is not part of the code, so the table
     * holds the 16 values twice. */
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

#else
#define reads_nibbles(type, to) ((void)(to), false)
#define store_nibbles(dst, block, parts, at, type, to) (void)0
#endif

#if LANES == 16

/* ---- Q6_K in AVX-512 ---- */

/* The codes stay in registers. That pays for f32 output, which is already limited by its stores. */
TD_INLINE bool reads_q6_k(block_type type, td_target to)
{
    return type.dtype == TD_Q6_K && to == TD_TO_F32;
}

/* The 64 codes around element `at`, from the layout that td_unpack_q6_k reads. Each quarter of the
 * register gets four codes of each group, since a byte shuffle cannot leave its quarter. */
TD_INLINE __m512i load_q6_k(const uint8_t *block, size_t at)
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

/* store_q6_k puts each code in the top byte of its lane, which keeps its sign and multiplies it by
 * 2^24. So the scales are divided by 2^24, which is exact: even the smallest f16 stays a normal
 * f32. Dividing the unpacker's scales instead makes the kernel a fifth slower. */
TD_INLINE void scale_q6_k(td_unpacked *parts, const uint8_t *block)
{
    v_f32 factors = __builtin_convertvector(load_codes((const int8_t *)block + 192), v_f32);
    _mm512_storeu_ps(parts->scales, factors * (td_load_f16(block + 208) * 0x1p-24f));
}

TD_INLINE void store_q6_k(uint8_t *dst, const uint8_t *block, const td_unpacked *parts, size_t at)
{
    const v_u32 in_word = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
    __m512i codes = load_q6_k(block, at);
    TD_UNROLL(2)
    for (size_t i = 0; i < STEP; i += LANES) {
        v_u32 to_top = (in_word + (uint32_t)(at + i) % 64 / 4) << 24 | 0x808080;
        v_f32 wide = _mm512_cvtepi32_ps(_mm512_shuffle_epi8(codes, (__m512i)to_top));
        _mm512_storeu_ps(dst + i * sizeof(float), wide * parts->scales[(at + i) / LANES]);
    }
}

#else
#define reads_q6_k(type, to) false
#define scale_q6_k(parts, block) (void)0
#define store_q6_k(dst, block, parts, at) (void)0
#endif
