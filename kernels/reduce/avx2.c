/* The reductions in AVX2. Eight lanes make two vectors, whose additions overlap in the pipeline. */
#include <immintrin.h>

#include "kernels/isa.h"
#include "kernels/reduce/reduce.h"

enum { WIDTH = 4, HALVES = TD_LANES / WIDTH };

#define LOAD_LANES(name, from) \
    __m256d name[HALVES] = {_mm256_loadu_pd(from), _mm256_loadu_pd((from) + WIDTH)}

static inline void store_lanes(double *lanes, const __m256d halves[HALVES])
{
    _mm256_storeu_pd(lanes, halves[0]);
    _mm256_storeu_pd(lanes + WIDTH, halves[1]);
}

static void extent_avx2(td_extent_lanes *lanes, const double *values, size_t count, double scale)
{
    LOAD_LANES(sum, lanes->sum);
    LOAD_LANES(min, lanes->min);
    LOAD_LANES(max, lanes->max);
    __m256i zeros = _mm256_loadu_si256((const void *)lanes->zeros);
    for (; count >= TD_LANES; count -= TD_LANES, values += TD_LANES) {
#pragma GCC unroll 2
        for (size_t h = 0; h < HALVES; h++) {
            __m256d x = _mm256_loadu_pd(values + h * WIDTH);
            sum[h] += x * scale;
            min[h] = _mm256_min_pd(min[h], x);
            max[h] = _mm256_max_pd(max[h], x);
            zeros -= _mm256_castpd_si256(_mm256_cmp_pd(x, _mm256_setzero_pd(), _CMP_EQ_OQ));
        }
    }
    store_lanes(lanes->sum, sum);
    store_lanes(lanes->min, min);
    store_lanes(lanes->max, max);
    _mm256_storeu_si256((void *)lanes->zeros, zeros);
    td_reducers_c.extent(lanes, values, count, scale);
}

static void spread_avx2(td_spread_lanes *lanes, int32_t *places, const double *values, size_t count,
                        const td_ruler *ruler)
{
    const td_ruler r = *ruler;
    LOAD_LANES(sum, lanes->sum);
    LOAD_LANES(squares, lanes->squares);
    for (; count >= TD_LANES; count -= TD_LANES, values += TD_LANES, places += TD_LANES) {
#pragma GCC unroll 2
        for (size_t h = 0; h < HALVES; h++) {
            __m256d deviation = _mm256_loadu_pd(values + h * WIDTH) * r.scale - r.centre;
            sum[h] += deviation;
            squares[h] += deviation * deviation;
            _mm_storeu_si128((void *)(places + h * WIDTH),
                             _mm256_cvttpd_epi32(deviation * r.slope + r.offset));
        }
    }
    store_lanes(lanes->sum, sum);
    store_lanes(lanes->squares, squares);
    td_reducers_c.spread(lanes, places, values, count, ruler);
}

static inline __m256d keep_largest(__m256d largest, __m256d values)
{
    return _mm256_max_pd(largest, _mm256_andnot_pd(_mm256_set1_pd(-0.0), values));
}

/* Fourteen accumulators would not fit the registers, so this makes a pass for each four lanes. */
static void pair_avx2(td_pair_lanes *lanes, const double *a, const double *b, size_t count,
                      const td_pair_scales *scales)
{
    const td_pair_scales s = *scales;
    size_t whole = count - count % TD_LANES;
    for (size_t lane = 0; lane < TD_LANES; lane += WIDTH) {
        __m256d aa = _mm256_loadu_pd(lanes->aa + lane), bb = _mm256_loadu_pd(lanes->bb + lane);
        __m256d ab = _mm256_loadu_pd(lanes->ab + lane), gaps = _mm256_loadu_pd(lanes->gaps + lane);
        __m256d max_a = _mm256_loadu_pd(lanes->max_a + lane);
        __m256d max_b = _mm256_loadu_pd(lanes->max_b + lane);
        __m256d max_gap = _mm256_loadu_pd(lanes->max_gap + lane);
        for (size_t i = lane; i < whole; i += TD_LANES) {
            __m256d u = _mm256_loadu_pd(a + i), v = _mm256_loadu_pd(b + i);
            __m256d x = u * s.a, y = v * s.b, gap = (u * s.before_gap - v * s.before_gap) * s.gap;
            aa += x * x;
            bb += y * y;
            ab += x * y;
            gaps += gap * gap;
            max_a = keep_largest(max_a, u);
            max_b = keep_largest(max_b, v);
            max_gap = keep_largest(max_gap, u - v);
        }
        _mm256_storeu_pd(lanes->aa + lane, aa);
        _mm256_storeu_pd(lanes->bb + lane, bb);
        _mm256_storeu_pd(lanes->ab + lane, ab);
        _mm256_storeu_pd(lanes->gaps + lane, gaps);
        _mm256_storeu_pd(lanes->max_a + lane, max_a);
        _mm256_storeu_pd(lanes->max_b + lane, max_b);
        _mm256_storeu_pd(lanes->max_gap + lane, max_gap);
    }
    td_reducers_c.pair(lanes, a + whole, b + whole, count - whole, scales);
}

const td_reducers td_reducers_avx2 = {extent_avx2, spread_avx2, pair_avx2};
