/* Reductions over doubles. Value i goes to lane i % TD_LANES and no multiplication is fused with an
 * addition, so every instruction set rounds exactly as plain C does. All of them add to the lanes
 * that they are given. A scale is a power of two that keeps sums and squares in range. */
#pragma once

#include "kernels/kernels.h"

enum { TD_LANES = 8 };

typedef struct td_extent_lanes {
    double sum[TD_LANES], min[TD_LANES], max[TD_LANES];
    uint64_t zeros[TD_LANES]; /* only their total has a meaning */
} td_extent_lanes;

/* A value's deviation is value * scale - centre, and its place is deviation * slope + offset. */
typedef struct td_ruler {
    double scale, centre, slope, offset;
} td_ruler;

typedef struct td_spread_lanes {
    double sum[TD_LANES], squares[TD_LANES]; /* of deviations */
} td_spread_lanes;

/* A pair's gap is (a * before_gap - b * before_gap) * gap. */
typedef struct td_pair_scales {
    double a, b, before_gap, gap;
} td_pair_scales;

typedef struct td_pair_lanes {
    double aa[TD_LANES], bb[TD_LANES], ab[TD_LANES], gaps[TD_LANES]; /* sums of scaled products */
    double max_a[TD_LANES], max_b[TD_LANES], max_gap[TD_LANES];      /* magnitudes, not scaled */
} td_pair_lanes;

/* A value that is not finite leaves a sum that is not, which is how callers find one. */
typedef void td_extent_fn(td_extent_lanes *lanes, const double *values, size_t count, double scale);
typedef void td_pair_fn(td_pair_lanes *lanes, const double *a, const double *b, size_t count,
                        const td_pair_scales *scales);
/* Also writes each value's place, truncated. The places must fit. */
typedef void td_spread_fn(td_spread_lanes *lanes, int32_t *places, const double *values,
                          size_t count, const td_ruler *ruler);

typedef struct td_reducers {
    td_extent_fn *extent;
    td_spread_fn *spread;
    td_pair_fn *pair;
} td_reducers;

extern const td_reducers td_reducers_c, td_reducers_avx2;

const td_reducers *td_reducers_for(td_isa isa);

static inline double td_deviation(const td_ruler *ruler, double value)
{
    return value * ruler->scale - ruler->centre;
}

static inline double td_place_of(const td_ruler *ruler, double deviation)
{
    return deviation * ruler->slope + ruler->offset;
}

static inline double td_lesser(double a, double b)
{
    return a < b ? a : b;
}

static inline double td_greater(double a, double b)
{
    return a > b ? a : b;
}
