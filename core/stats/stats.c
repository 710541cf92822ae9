#include "core/stats/stats.h"

#include <math.h>

/* Neighbours often share a bin, and would wait for each other's increment in a single table. */
enum { TABLES = 4 };

typedef struct spread {
    double sum, squares; /* of the ruler's deviations */
    uint64_t counts[TABLES][TD_BINS];
} spread;

typedef struct binning {
    td_ruler ruler;       /* estimates a value's bin, and never too high */
    double ends[TD_BINS]; /* the last is infinite */
    bool all_finite;
} binning;

static double scale_of(const td_summary *summary)
{
    return td_safe_scale(td_greater(-summary->min, summary->max));
}

static double clamp(double value, double low, double high)
{
    return td_greater(low, td_lesser(high, value));
}

void td_histogram_edges(double edges[TD_BINS + 1], const td_summary *summary)
{
    bool constant = summary->min == summary->max;
    double low = constant ? summary->min - 0.5 : summary->min;
    double high = constant ? summary->max + 0.5 : summary->max;
    double scale = constant ? 1 : scale_of(summary), step = (high * scale - low * scale) / TD_BINS;
    for (size_t i = 1; i < TD_BINS; i++)
        edges[i] = clamp(((double)i * step + low * scale) / scale, low, high);
    edges[0] = low;
    edges[TD_BINS] = high;
}

static void plan_bins(binning *bins, const td_summary *summary)
{
    double edges[TD_BINS + 1];
    td_histogram_edges(edges, summary);
    memcpy(bins->ends, edges + 1, sizeof bins->ends);
    bins->ends[TD_BINS - 1] = INFINITY;
    bins->all_finite = !summary->nan && !summary->inf;
    if (summary->min == summary->max)
        return;

    /* The ruler's estimate rises with the value. So if the estimate for each edge is below that
     * edge's index, no value's estimate is past its true bin, despite rounding. */
    td_ruler *ruler = &bins->ruler;
    ruler->slope = TD_BINS / (summary->max * ruler->scale - summary->min * ruler->scale);
    double offset = INFINITY;
    for (size_t i = 0; i <= TD_BINS; i++)
        offset = td_lesser(offset, (double)i - td_deviation(ruler, edges[i]) * ruler->slope);
    ruler->offset = offset - 1e-9;
    /* If the range holds only a few representable values, the first estimates would be negative. */
    if (td_place_of(ruler, td_deviation(ruler, summary->min)) <= -1)
        ruler->slope = ruler->offset = 0;
}

static inline size_t find_bin(const binning *bins, double value, int32_t place)
{
    size_t bin = (size_t)place;
    while (__builtin_expect(value >= bins->ends[bin], 0))
        bin++;
    return bin;
}

static void spread_tile(void *result, const td_values *tile, const void *context)
{
    spread *total = result;
    const binning *bins = context;
    const double *values = tile->of[0];
    size_t count = bins->all_finite ? tile->count : td_keep_finite(tile->of[0], tile->count);
    int32_t places[TD_TILE_VALUES];
    td_spread_lanes lanes = {0};
    tile->reducers->spread(&lanes, places, values, count, &bins->ruler);

    double sum = 0, squares = 0;
    for (size_t lane = 0; lane < TD_LANES; lane++) {
        sum += lanes.sum[lane];
        squares += lanes.squares[lane];
    }
    total->sum += sum;
    total->squares += squares;

    size_t i = 0;
    for (; i + TABLES <= count; i += TABLES) {
#pragma GCC unroll 4
        for (size_t table = 0; table < TABLES; table++)
            total->counts[table][find_bin(bins, values[i + table], places[i + table])]++;
    }
    for (; i < count; i++)
        total->counts[0][find_bin(bins, values[i], places[i])]++;
}

static void add_spread(void *result, const void *later)
{
    spread *total = result;
    const spread *part = later;
    total->sum += part->sum;
    total->squares += part->squares;
    for (size_t table = 0; table < TABLES; table++)
        for (size_t bin = 0; bin < TD_BINS; bin++)
            total->counts[0][bin] += part->counts[table][bin];
}

static td_status compute_spread(td_figures *figures, const td_work *work, const td_stats *item,
                                const binning *bins, td_error *err)
{
    spread total = {0};
    td_pass pass = {&item->subject, 1,   item->outline.elements, sizeof total, spread_tile,
                    add_spread,     bins};
    TD_TRY(td_pass_run(&total, work, &pass, err));
    memcpy(figures->counts, total.counts[0], sizeof figures->counts);

    /* The mean of the deviations is the rounding error of the first pass's mean. It improves that
     * mean only if the values lie close to it. */
    double count = (double)figures->finite, error = total.sum / count, mean = bins->ruler.centre;
    double std = sqrt(td_greater(total.squares / count - error * error, 0));
    if (fabs(mean) > std)
        mean += error;
    const td_summary *summary = &figures->summary;
    figures->mean = clamp(mean / bins->ruler.scale, summary->min, summary->max);
    figures->std = td_lesser(std / bins->ruler.scale, td_greater(-summary->min, summary->max));
    return TD_OK;
}

static td_status compute_figures(td_stats *item, const td_work *work, td_error *err)
{
    td_figures *figures = &item->figures;
    td_summary *summary = &figures->summary;
    TD_TRY(td_summarize(summary, work, &item->subject, &item->outline, 1, err));
    figures->finite = item->outline.elements - summary->nan - summary->inf;
    if (!figures->finite)
        return TD_OK;

    binning bins = {.ruler.scale = scale_of(summary)};
    if (summary->min == summary->max) {
        plan_bins(&bins, summary);
        figures->mean = summary->min;
        figures->counts[find_bin(&bins, summary->min, 0)] = figures->finite;
        return TD_OK;
    }
    if (bins.ruler.scale != 1) /* F64 near its limits, whose sum may have overflowed */
        TD_TRY(td_summarize(summary, work, &item->subject, &item->outline, bins.ruler.scale, err));
    bins.ruler.centre = clamp(summary->sum / (double)figures->finite,
                              summary->min * bins.ruler.scale, summary->max * bins.ruler.scale);
    plan_bins(&bins, summary);
    return compute_spread(figures, work, item, &bins, err);
}

static td_status get_figures(td_stats *item, const td_work *work, td_error *err)
{
    const td_cache_key *key = &item->outline.key;
    TD_TRY(td_outline_of(&item->outline, work, &item->subject, false, err));
    if (td_cache_read(&item->figures, sizeof item->figures, work->engine->results, key))
        return TD_OK;
    TD_TRY(compute_figures(item, work, err));
    td_cache_write(work->engine->results, key, &item->figures, sizeof item->figures,
                   work->began_ms);
    return TD_OK;
}

static td_status get_sha256(td_stats *item, const td_work *work, td_error *err)
{
    td_outline stored;
    TD_TRY(td_outline_of(&stored, work, &item->subject, true, err));
    if (td_cache_read(item->sha256, sizeof item->sha256, work->engine->results, &stored.key))
        return TD_OK;
    td_hash hash = td_hash_begin();
    td_status status = td_pass_stored(&hash, work, &item->subject, err);
    TD_TRY(td_hash_end(item->sha256, &hash, err));
    if (status == TD_OK)
        td_cache_write(work->engine->results, &stored.key, item->sha256, sizeof item->sha256,
                       work->began_ms);
    return status;
}

typedef struct batch {
    td_stats *items;
    const td_work *work;
} batch;

/* A hash cannot be split and needs about as long as the figures, so it runs beside them. */
static td_status run_half(void *context, size_t index, td_error *err)
{
    const batch *b = context;
    td_stats *item = &b->items[index / 2];
    td_status status;
    if (index % 2 == 0) {
        status = get_sha256(item, b->work, err);
        item->has_sha256 = status == TD_OK;
        return status == TD_DTYPE_REQUIRED || td_is_tensor_error(status) ? TD_OK : status;
    }
    status = get_figures(item, b->work, err);
    if (!td_is_tensor_error(status))
        return status;
    item->error = *err;
    return TD_OK;
}

td_status td_stats_compute(td_stats *items, size_t count, const td_work *work, td_error *err)
{
    return td_run_tasks(work, run_half, &(batch){items, work}, 2 * count, err);
}
