/* What td_reducers work on. Value i goes to lane i % TD_LANES and no multiplication is fused with
 * an addition, so every instruction set rounds exactly as plain C does. A scale is a power of two
 * that keeps sums and squares in range. */
#pragma once

#include "kernels/kernels.h"

enum { TD_LANES = 8 };

struct td_extent_lanes {
    double sum[TD_LANES], min[TD_LANES], max[TD_LANES];
    uint64_t zeros[TD_LANES]; /* only their total has a meaning */
};

/* A value's deviation is value * scale - centre, and its place is deviation * slope + offset. */
struct td_ruler {
    double scale, centre, slope, offset;
};

struct td_spread_lanes {
    double sum[TD_LANES], squares[TD_LANES]; /* of deviations */
};

/* A pair's gap is (a * before_gap - b * before_gap) * gap. */
struct td_pair_scales {
    double a, b, before_gap, gap;
};

struct td_pair_lanes {
    double aa[TD_LANES], bb[TD_LANES], ab[TD_LANES], gaps[TD_LANES]; /* sums of scaled products */
    double max_a[TD_LANES], max_b[TD_LANES], max_gap[TD_LANES];      /* magnitudes, not scaled */
};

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
