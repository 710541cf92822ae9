#include "core/stats/summary.h"

#include <math.h>

#include "core/base/util.h"

/* Halfway from F16's largest value to the next power of two, where a tie rounds up. */
static const double f16_limit = 65520;

static const td_summary nothing = {
    .first_nonfinite = UINT64_MAX, .min = INFINITY, .max = -INFINITY};

size_t td_keep_finite(double *values, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        values[kept] = values[i];
        kept += isfinite(values[i]) != 0;
    }
    return kept;
}

static void add_summary(void *result, const void *later)
{
    td_summary *total = result;
    const td_summary *part = later;
    total->nan += part->nan;
    total->inf += part->inf;
    total->zeros += part->zeros;
    total->f16_overflow += part->f16_overflow;
    total->first_nonfinite = td_min(total->first_nonfinite, part->first_nonfinite);
    total->min = td_lesser(total->min, part->min);
    total->max = td_greater(total->max, part->max);
    total->sum += part->sum;
}

static td_summary summarize_finite(const td_values *tile, size_t count, double scale)
{
    td_extent_lanes lanes = {0};
    for (size_t lane = 0; lane < TD_LANES; lane++) {
        lanes.min[lane] = INFINITY;
        lanes.max[lane] = -INFINITY;
    }
    tile->reducers->extent(&lanes, tile->of[0], count, scale);
    td_summary part = nothing;
    for (size_t lane = 0; lane < TD_LANES; lane++) {
        part.zeros += lanes.zeros[lane];
        part.min = td_lesser(part.min, lanes.min[lane]);
        part.max = td_greater(part.max, lanes.max[lane]);
        part.sum += lanes.sum[lane];
    }
    return part;
}

static void summarize_tile(void *result, const td_values *tile, const void *context)
{
    double scale = *(const double *)context, *values = tile->of[0];
    size_t count = tile->count;
    td_summary part = summarize_finite(tile, count, scale);
    if (!isfinite(part.sum)) {
        size_t first = 0, nan = 0;
        while (first < count && isfinite(values[first]))
            first++;
        for (size_t i = first; i < count; i++)
            nan += isnan(values[i]) != 0;
        count = td_keep_finite(values, count);
        part = summarize_finite(tile, count, scale);
        part.nan = nan;
        part.inf = tile->count - count - nan;
        if (count < tile->count)
            part.first_nonfinite = tile->first + first;
    }
    if (part.min <= -f16_limit || part.max >= f16_limit)
        for (size_t i = 0; i < count; i++)
            part.f16_overflow += fabs(values[i]) >= f16_limit;
    add_summary(result, &part);
}

td_status td_summarize(td_summary *summary, const td_work *work, const td_subject *subject,
                       const td_outline *outline, double scale, td_error *err)
{
    td_pass pass = {subject,     1,     outline->elements, sizeof *summary, summarize_tile,
                    add_summary, &scale};
    *summary = nothing;
    return td_pass_run(summary, work, &pass, err);
}

void td_summary_append_index(td_buffer *out, const td_summary *summary, const td_outline *outline)
{
    if (!summary->nan && !summary->inf) {
        td_buffer_puts(out, "null");
        return;
    }
    uint64_t index[TD_MAX_RANK], rest = summary->first_nonfinite;
    for (size_t axis = outline->ndim; axis-- > 0; rest /= outline->shape[axis])
        index[axis] = rest % outline->shape[axis];
    td_append_shape(out, index, outline->ndim);
}
