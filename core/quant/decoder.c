#include "core/quant/decoder.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "kernels/plain.h"

enum {
    PIECE = TD_MAX_INDEXED_GROUPS, /* values that pass through all steps together, within L1 */
    JOB_VALUES = 128 * 1024,
    AREA_VALUES = 512 * 1024,
    AHEAD_BYTES = 4 << 20, /* of codes */
};

static uint64_t count_groups(const td_weight *weight)
{
    return td_ceil_div(weight->columns, weight->scales.column_span);
}

typedef struct index_survey {
    bool is_shuffled, leaves_first_group;
} index_survey;

static td_status check_groups(index_survey *survey, const td_weight *weight, const uint8_t *index,
                              uint64_t first, size_t count, td_error *err)
{
    uint64_t groups = count_groups(weight), span = weight->scales.column_span;
    for (size_t i = 0; i < count; i++) {
        uint64_t group = td_load_u32(index + 4 * i);
        if (group >= groups)
            return td_fail(err, TD_NEEDS_SCALES,
                           "entry %" PRIu64 " of '%.200s' is %" PRId32 ", but there are %" PRIu64
                           " groups, so the file is corrupt",
                           first + i, weight->group_index.tensor->name, (int32_t)group, groups);
        survey->is_shuffled |= first + i - group * span >= span;
        survey->leaves_first_group |= group > 0;
    }
    return TD_OK;
}

td_status td_check_group_index(const td_weight *weight, const td_model *model, td_error *err)
{
    const td_tensor *index = weight->group_index.tensor;
    if (!index || weight->index_state != TD_INDEX_UNREAD)
        return TD_OK;
    td_source source = {0};
    td_status status = td_source_open_tensor(&source, td_model_file_of(model, index), index, err);
    index_survey survey = {0};
    uint8_t entries[4 * PIECE];
    for (uint64_t at = 0; at < weight->columns && status == TD_OK; at += PIECE) {
        size_t count = td_min(weight->columns - at, PIECE);
        status = td_source_read(&source, entries, at, count, err);
        if (status == TD_OK)
            status = check_groups(&survey, weight, entries, at, count, err);
    }
    if (status == TD_OK && survey.is_shuffled && !survey.leaves_first_group)
        status = td_fail(err, TD_NEEDS_SCALES,
                         "'%.200s' is all zeros, which some readers obey and others ignore",
                         index->name);
    if (td_source_check(&source, err) != TD_OK)
        status = err->code;
    td_source_close(&source);
    if (status == TD_OK) /* a cache, to which every thread would write the same */
        ((td_weight *)weight)->index_state =
            survey.is_shuffled ? TD_INDEX_SHUFFLED : TD_INDEX_IN_ORDER;
    return status;
}

static td_status read_map(float *map, td_loader *loader, const td_tensor *tensor, td_error *err)
{
    const td_file *file = td_model_file_of(loader->model, tensor);
    TD_TRY(td_source_open_file(loader->source, file, err));
    return td_file_read(map, file, loader->source->fd, tensor->offset, tensor->bytes, err);
}

td_status td_decoder_open(td_decoder *d, const td_weight *weight, const td_model *model,
                          td_source *source, td_pool *pool, td_error *err)
{
    if (d->weight == weight)
        return TD_OK;
    const td_kernels *kernels = td_pool_kernels(pool);
    d->weight = NULL;
    d->pool = pool;
    d->loader = (td_loader){model, source, kernels, d->loader.lines};
    for (uint8_t code = 0; code < 16; code++)
        d->code_map[code] = td_read_f4(&code, 0);
    if (weight->code_map)
        TD_TRY(read_map(d->code_map, &d->loader, weight->code_map, err));
    if (weight->scale_map)
        TD_TRY(read_map(d->scale_map, &d->loader, weight->scale_map, err));
    d->weight = weight;
    return TD_OK;
}

uint64_t td_decoder_memory(const td_weight *weight)
{
    uint64_t codes = weight->codes.transposed ? AHEAD_BYTES : AREA_VALUES;
    return td_min(codes, weight->rows * weight->columns) + AREA_VALUES;
}

void td_decoder_free(td_decoder *d)
{
    td_window *windows[] = {&d->codes,  &d->scales, &d->zeros,
                            &d->biases, &d->outer,  &d->group_index};
    for (size_t i = 0; i < TD_COUNT(windows); i++)
        free(windows[i]->memory.data);
    free(d->loader.lines.data);
}

/* ---- Decoding what is in the windows ---- */

static bool is_shuffled(const td_weight *weight)
{
    return weight->index_state == TD_INDEX_SHUFFLED;
}

/* bitsandbytes' double quantization. `spare` has room for `count` floats. */
static void decode_scales(float *scales, float *spare, const td_decoder *d, uint64_t first,
                          size_t count)
{
    const td_weight *weight = d->weight;
    uint64_t each = weight->outer.column_span / weight->scales.column_span;
    for (size_t i = 0; i < count; i++) {
        scales[i] = d->scale_map[(size_t)scales[i]];
        spare[i] = 0;
    }
    for (size_t done = 0, run; done < count; done += run) {
        float outer;
        run = td_min(count - done, each - (first + done) % each);
        td_window_cells(&outer, &d->outer, &d->loader, 0, (first + done) / each, 1);
        td_groups group = {&outer, spare, &weight->constant, 1};
        d->loader.kernels->quant.scale(scales + done, run, &group, run, run);
    }
}

static void apply_groups(float *values, const td_decoder *d, uint64_t row, uint64_t column,
                         size_t count)
{
    const td_weight *weight = d->weight;
    const td_loader *loader = &d->loader;
    uint64_t span = weight->scales.column_span, first = is_shuffled(weight) ? 0 : column / span;
    size_t n = is_shuffled(weight) ? count_groups(weight) : (column + count - 1) / span - first + 1;
    float scales[PIECE], zeros[PIECE], biases[PIECE];

    td_window_cells(scales, &d->scales, loader, row, first, n);
    if (weight->last_step == TD_LAST_NESTED)
        decode_scales(scales, zeros, d, first, n);
    if (weight->biases.tensor)
        td_window_cells(biases, &d->biases, loader, row, first, n);
    if (weight->zeros.tensor)
        td_window_cells(zeros, &d->zeros, loader, row, first, n);
    for (size_t i = 0; i < n; i++)
        zeros[i] = (weight->zeros.tensor ? zeros[i] : 0) + weight->zero_offset;

    td_groups groups = {scales, zeros, weight->biases.tensor ? biases : NULL, n};
    if (is_shuffled(weight))
        loader->kernels->quant.scale_indexed(values, count, &groups,
                                             td_window_at(&d->group_index, 0, 4 * column));
    else
        loader->kernels->quant.scale(values, count, &groups, span - column % span, span);
}

static void decode_piece(uint8_t *dst, const td_decoder *d, td_target to, uint64_t row,
                         uint64_t column, size_t count)
{
    const td_weight *weight = d->weight;
    const td_loader *loader = &d->loader;
    _Alignas(64) float values[PIECE];
    const float *table = weight->code_map || weight->codes.dtype == TD_F4 ? d->code_map : NULL;
    td_window_codes(values, &d->codes, loader, table, row, column, count);
    apply_groups(values, d, row, column, count);
    if (weight->last_step == TD_LAST_MULTIPLY || weight->last_step == TD_LAST_DIVIDE) {
        float last = weight->constant;
        if (weight->outer.tensor)
            td_window_cells(&last, &d->outer, loader, row, 0, 1);
        (weight->last_step == TD_LAST_DIVIDE
             ? loader->kernels->quant.divide
             : loader->kernels->quant.multiply)(values, count, last);
    }
    loader->kernels->convert[TD_F32][to](dst, (const uint8_t *)values, count);
}

typedef struct area_jobs {
    const td_decoder *decoder;
    uint8_t *dst;
    td_target to;
    td_area area;
    size_t count;
} area_jobs;

static void decode_job(void *context, size_t index)
{
    const area_jobs *jobs = context;
    uint64_t width = jobs->area.right - jobs->area.left;
    size_t end = td_min((index + 1) * JOB_VALUES, jobs->count);
    for (size_t at = index * JOB_VALUES, count; at < end; at += count) {
        count = td_min(td_min(end - at, width - at % width), PIECE);
        decode_piece(jobs->dst + at * TD_TARGET_BYTES(jobs->to), jobs->decoder, jobs->to,
                     jobs->area.top + at / width, jobs->area.left + at % width, count);
    }
}

/* ---- Filling the windows ---- */

/* The area, with as much of what will be wanted after it as the budget holds. */
static td_area with_ahead(const td_decoder *d, td_area area)
{
    const td_weight *weight = d->weight;
    td_area wide = {area.top, 0, td_min(area.left, d->ahead.left),
                    td_max(area.right, d->ahead.right)};
    /* Small groups can make the scales larger than the codes. */
    uint64_t width = wide.right - wide.left;
    uint64_t groups =
        is_shuffled(weight) ? count_groups(weight) : width / weight->scales.column_span;
    uint64_t row_bytes =
        td_max(width * weight->codes.bits / weight->codes.row_span / 8, 16 * (groups + 1));
    wide.bottom = td_min(d->ahead.bottom, area.top + AHEAD_BYTES / row_bytes);
    return wide.bottom > area.bottom ? wide : area;
}

static td_status load(td_decoder *d, td_window *window, const td_plane *plane, td_area area,
                      td_error *err)
{
    const td_weight *weight = d->weight;
    if (!plane->tensor || td_window_covers(window, plane, area))
        return TD_OK;
    if (plane->words_transposed || plane->transposed)
        area = with_ahead(d, area);
    if (plane != &weight->codes && is_shuffled(weight)) {
        area.left = 0;
        area.right = weight->columns;
    }
    return td_window_load(window, &d->loader, weight, plane, area, err);
}

static td_status load_group_index(td_decoder *d, td_area area, td_error *err)
{
    const td_weight *weight = d->weight;
    area = (td_area){0, 1, area.left, area.right};
    if (td_window_covers(&d->group_index, &weight->group_index, area))
        return TD_OK;
    TD_TRY(td_window_load(&d->group_index, &d->loader, weight, &weight->group_index, area, err));
    /* Checked once already, but the file may be being written to. */
    index_survey unused = {0};
    td_status status = check_groups(&unused, weight, d->group_index.memory.data, area.left,
                                    area.right - area.left, err);
    if (status != TD_OK)
        d->group_index.plane = NULL;
    return status;
}

static td_status load_area(td_decoder *d, td_area area, td_error *err)
{
    const td_weight *weight = d->weight;
    TD_TRY(load(d, &d->codes, &weight->codes, area, err));
    TD_TRY(load(d, &d->scales, &weight->scales, area, err));
    TD_TRY(load(d, &d->zeros, &weight->zeros, area, err));
    TD_TRY(load(d, &d->biases, &weight->biases, area, err));
    TD_TRY(load(d, &d->outer, &weight->outer, area, err));
    return is_shuffled(weight) ? load_group_index(d, area, err) : TD_OK;
}

/* A run is the end of one row, some whole rows, and the start of another. */
td_status td_decoder_read(uint8_t *dst, td_decoder *d, td_target to, uint64_t first, size_t count,
                          td_error *err)
{
    uint64_t columns = d->weight->columns;
    while (count) {
        uint64_t row = first / columns, column = first % columns, most = td_min(count, AREA_VALUES);
        td_area area = {row, row + 1, column, td_min(columns, column + most)};
        if (!column && most >= columns)
            area.bottom = row + most / columns;
        TD_TRY(load_area(d, area, err));

        area_jobs jobs = {d, dst, to, area, (area.bottom - area.top) * (area.right - area.left)};
        td_pool_run(d->pool, decode_job, &jobs, td_ceil_div(jobs.count, JOB_VALUES));
        dst += jobs.count * TD_TARGET_BYTES(to);
        first += jobs.count;
        count -= jobs.count;
    }
    return TD_OK;
}
