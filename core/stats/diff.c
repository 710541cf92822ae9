#include "core/stats/diff.h"

#include <float.h>
#include <math.h>

typedef struct sums {
    uint64_t nonfinite;
    double aa, bb, ab, gaps, max_a, max_b, max_gap;
} sums;

static void add_sums(void *result, const void *later)
{
    sums *total = result;
    const sums *part = later;
    total->nonfinite += part->nonfinite;
    total->aa += part->aa;
    total->bb += part->bb;
    total->ab += part->ab;
    total->gaps += part->gaps;
    total->max_a = td_greater(total->max_a, part->max_a);
    total->max_b = td_greater(total->max_b, part->max_b);
    total->max_gap = td_greater(total->max_gap, part->max_gap);
}

static sums sum_finite(const td_values *tile, const td_pair_scales *scales)
{
    td_pair_lanes l = {0};
    tile->reducers->pair(&l, tile->of[0], tile->of[1], tile->count, scales);
    sums part = {0};
    for (size_t i = 0; i < TD_LANES; i++)
        add_sums(&part, &(sums){0, l.aa[i], l.bb[i], l.ab[i], l.gaps[i], l.max_a[i], l.max_b[i],
                                l.max_gap[i]});
    return part;
}

static void compare_tile(void *result, const td_values *tile, const void *scales)
{
    sums part = sum_finite(tile, scales);
    if (!isfinite(part.gaps)) {
        double *a = tile->of[0], *b = tile->of[1];
        uint64_t nonfinite = 0;
        for (size_t i = 0; i < tile->count; i++) {
            if (isfinite(a[i]) && isfinite(b[i]))
                continue;
            a[i] = b[i] = 0; /* zeros change none of the sums */
            nonfinite++;
        }
        part = sum_finite(tile, scales);
        part.nonfinite = nonfinite;
    }
    add_sums(result, &part);
}

static td_status measure(td_diff *item, const td_work *work, uint64_t elements, td_error *err)
{
    td_pair_scales scales = {1, 1, 1, 1};
    sums total = {0};
    td_pass pass = {item->subjects, 2, elements, sizeof total, compare_tile, add_sums, &scales};
    TD_TRY(td_pass_run(&total, work, &pass, err));

    scales = (td_pair_scales){.a = td_safe_scale(total.max_a),
                              .b = td_safe_scale(total.max_b),
                              .before_gap = isinf(total.max_gap) ? 0.5 : 1,
                              .gap = td_safe_scale(td_lesser(total.max_gap, DBL_MAX))};
    if (scales.a != 1 || scales.b != 1 || scales.gap != 1) { /* F64 near its limits */
        total = (sums){0};
        TD_TRY(td_pass_run(&total, work, &pass, err));
    }

    td_distance *distance = &item->distance;
    *distance = (td_distance){total.nonfinite, NAN, NAN, NAN, NAN};
    if (total.nonfinite < elements) {
        double mean_square = total.gaps / (double)(elements - total.nonfinite);
        distance->max_abs = total.max_gap;
        distance->rmse = sqrt(mean_square) / scales.gap / scales.before_gap;
    }
    if (total.bb > 0)
        distance->relative_error =
            sqrt(total.gaps) / sqrt(total.bb) * (scales.b / scales.gap) / scales.before_gap;
    if (total.aa > 0 && total.bb > 0) /* one sqrt, so that equal tensors give exactly 1 */
        distance->cosine = td_greater(-1, td_lesser(1, total.ab / sqrt(total.aa * total.bb)));
    return TD_OK;
}

static td_status get_distance(td_diff *item, const td_work *work, td_error *err)
{
    td_outline outlines[2];
    for (size_t i = 0; i < 2; i++)
        if (td_outline_of(&outlines[i], work, &item->subjects[i], false, err) != TD_OK)
            return td_error_context(err, "in '%.300s'", item->subjects[i].entry.model->id);
    td_cache_key key;
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, &outlines[0].key, sizeof key);
    td_hash_bytes(&hash, &outlines[1].key, sizeof key);
    TD_TRY(td_hash_end(key.digest, &hash, err));

    if (td_cache_read(&item->distance, sizeof item->distance, work->engine->results, &key))
        return TD_OK;
    TD_TRY(measure(item, work, outlines[0].elements, err));
    td_cache_write(work->engine->results, &key, &item->distance, sizeof item->distance,
                   work->began_ms);
    return TD_OK;
}

typedef struct batch {
    td_diff *items;
    const td_work *work;
} batch;

static td_status run_pair(void *context, size_t index, td_error *err)
{
    const batch *b = context;
    td_status status = get_distance(&b->items[index], b->work, err);
    if (!td_is_tensor_error(status))
        return status;
    b->items[index].error = *err;
    return TD_OK;
}

td_status td_diff_compute(td_diff *items, size_t count, const td_work *work, td_error *err)
{
    return td_run_tasks(work, run_pair, &(batch){items, work}, count, err);
}
