/* The reference reductions, which also finish the last few values for every instruction set. */
#include "kernels/reduce/reduce.h"

#include <math.h>

#include "kernels/isa.h"

static void extent_c(td_extent_lanes *lanes, const double *values, size_t count, double scale)
{
    for (size_t i = 0; i < count; i++) {
        size_t lane = i % TD_LANES;
        lanes->sum[lane] += values[i] * scale;
        lanes->min[lane] = td_lesser(lanes->min[lane], values[i]);
        lanes->max[lane] = td_greater(lanes->max[lane], values[i]);
        lanes->zeros[lane] += values[i] == 0;
    }
}

static void spread_c(td_spread_lanes *lanes, int32_t *places, const double *values, size_t count,
                     const td_ruler *ruler)
{
    for (size_t i = 0; i < count; i++) {
        double deviation = td_deviation(ruler, values[i]);
        lanes->sum[i % TD_LANES] += deviation;
        lanes->squares[i % TD_LANES] += deviation * deviation;
        places[i] = (int32_t)td_place_of(ruler, deviation);
    }
}

static void pair_c(td_pair_lanes *lanes, const double *a, const double *b, size_t count,
                   const td_pair_scales *scales)
{
    for (size_t i = 0; i < count; i++) {
        size_t lane = i % TD_LANES;
        double x = a[i] * scales->a, y = b[i] * scales->b;
        double gap = (a[i] * scales->before_gap - b[i] * scales->before_gap) * scales->gap;
        lanes->aa[lane] += x * x;
        lanes->bb[lane] += y * y;
        lanes->ab[lane] += x * y;
        lanes->gaps[lane] += gap * gap;
        lanes->max_a[lane] = td_greater(lanes->max_a[lane], fabs(a[i]));
        lanes->max_b[lane] = td_greater(lanes->max_b[lane], fabs(b[i]));
        lanes->max_gap[lane] = td_greater(lanes->max_gap[lane], fabs(a[i] - b[i]));
    }
}

const td_reducers td_reducers_c = {extent_c, spread_c, pair_c};
