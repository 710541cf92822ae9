#include "core/quant/decoder.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "kernels/number.h"

enum {
    JOB_VALUES = 128 * 1024,
    AREA_VALUES = 512 * 1024,
    AHEAD_BYTES = 4 << 20,    /* of codes */
    BATCH_BYTES = 128 * 1024, /* read and then transposed at a time, which stays within L2 */
    FREE_GAP = 256,           /* reading through a gap this short costs less than a system call */
    CHEAP_GAP = 4096,         /* and through this one, if the lines around it are long */
    CACHE_LINE = 64,
    INDEX_BATCH = 4096, /* entries of a group index that are checked at a time */
};

/* Every byte of every plane is read here. */
static td_status read_plane(uint8_t *dst, const td_decoder *d, td_plane_id id, uint64_t offset,
                            size_t length, td_error *err)
{
    const td_tensor *tensor = d->weight->tensors[id];
    const td_file *file = td_model_file_of(d->model, tensor);
    TD_TRY(td_source_open_file(d->source, file, err));
    return td_file_read(dst, file, d->source->fd, tensor->offset + offset, length, err);
}

/* ---- The group index ---- */

typedef struct index_summary {
    bool is_shuffled, has_nonzero;
} index_summary;

static td_status check_groups(index_summary *summary, const td_weight *weight, const uint8_t *index,
                              uint64_t first, size_t count, td_error *err)
{
    uint64_t groups = td_groups_in_row(&weight->layout), span = weight->layout.scales.column_span;
    for (size_t i = 0; i < count; i++) {
        uint64_t group = td_load_u32(index + 4 * i);
        if (group >= groups)
            return td_fail(err, TD_NEEDS_SCALES,
                           "entry %" PRIu64 " of '%.200s' is %" PRId32 ", but there are %" PRIu64
                           " groups, so the file is corrupt",
                           first + i, weight->tensors[TD_PLANE_GROUP_INDEX]->name, (int32_t)group,
                           groups);
        summary->is_shuffled |= first + i - group * span >= span;
        summary->has_nonzero |= group > 0;
    }
    return TD_OK;
}

td_status td_check_group_index(const td_weight *weight, const td_model *model, td_error *err)
{
    const td_tensor *index = weight->tensors[TD_PLANE_GROUP_INDEX];
    if (!index || weight->index_state != TD_INDEX_UNREAD)
        return TD_OK;
    td_source source = {0};
    const td_decoder d = {.weight = weight, .model = model, .source = &source};
    td_status status = TD_OK;
    index_summary summary = {0};
    uint8_t entries[4 * INDEX_BATCH];
    for (uint64_t at = 0; at < weight->layout.columns && status == TD_OK; at += INDEX_BATCH) {
        size_t count = td_min(weight->layout.columns - at, INDEX_BATCH);
        status = read_plane(entries, &d, TD_PLANE_GROUP_INDEX, 4 * at, 4 * count, err);
        if (status == TD_OK)
            status = check_groups(&summary, weight, entries, at, count, err);
    }
    if (status == TD_OK && summary.is_shuffled && !summary.has_nonzero)
        status = td_fail(err, TD_NEEDS_SCALES,
                         "'%.200s' is all zeros, which some readers obey and others ignore",
                         index->name);
    if (td_source_check(&source, err) != TD_OK)
        status = err->code;
    td_source_close(&source);
    if (status == TD_OK) /* threads may race here, but they all store the same value */
        ((td_weight *)weight)->index_state =
            summary.is_shuffled ? TD_INDEX_SHUFFLED : TD_INDEX_IN_ORDER;
    return status;
}

/* ---- Filling the windows ---- */

/* Reads a box of the file's lines. `pitch` is the box's width, which skips the gaps between the
 * lines, or the length of a line, which reads through them. */
static td_status read_box(uint8_t *dst, size_t pitch, const td_decoder *d, td_plane_id id,
                          td_box box, td_error *err)
{
    const td_plane *plane = &d->input.layout.planes[id];
    uint64_t line_bytes = plane->line_bytes * (plane->packing == TD_PACK_TILES ? TD_TILE_LINES : 1);
    uint64_t at = box.line * line_bytes + box.byte;
    if (pitch == line_bytes)
        return read_plane(dst, d, id, at, (box.height - 1) * pitch + box.width, err);
    for (uint64_t i = 0; i < box.height; i++)
        TD_TRY(read_plane(dst + i * pitch, d, id, at + i * line_bytes, box.width, err));
    return TD_OK;
}

static size_t reading_pitch(uint64_t width, uint64_t line_bytes)
{
    uint64_t gap = line_bytes - width;
    return gap <= td_min(FREE_GAP, 16 * width) || gap <= td_min(CHEAP_GAP, 8 * width) ? line_bytes
                                                                                      : width;
}

/* Fills a window of a words_transposed plane, from a batch of the file's lines at a time so that
 * they are transposed while they are in the cache. */
static td_status read_transposed(uint8_t *dst, size_t dst_pitch, td_decoder *d, td_plane_id id,
                                 td_box wanted, td_error *err)
{
    td_box stored = {wanted.byte / 4, wanted.width / 4, wanted.line * 4, wanted.height * 4};
    size_t pitch = reading_pitch(stored.width, d->input.layout.planes[id].line_bytes);
    uint64_t batch = td_min(td_max(BATCH_BYTES / pitch / 16, 1) * 16, stored.height);
    TD_TRY(td_scratch_reserve(&d->file_lines, batch * pitch, err));
    for (uint64_t done = 0; done < stored.height; done += batch) {
        td_box part = {stored.line + done, td_min(batch, stored.height - done), stored.byte,
                       stored.width};
        TD_TRY(read_box(d->file_lines.data, pitch, d, id, part, err));
        td_pool_kernels(d->pool)->quant.transpose(dst + 4 * done, dst_pitch, d->file_lines.data,
                                                  pitch, part.height, wanted.height);
    }
    return TD_OK;
}

/* The area, extended by as much of d->ahead as fits in AHEAD_BYTES. */
static td_area with_ahead(const td_decoder *d, td_area area)
{
    const td_quant_layout *layout = &d->input.layout;
    td_area wide = {area.top, 0, td_min(area.left, d->ahead.left),
                    td_max(area.right, d->ahead.right)};
    /* Small groups can make the scales larger than the codes. */
    uint64_t width = wide.right - wide.left;
    uint64_t groups = td_plane_exists(&layout->group_index) ? td_groups_in_row(layout)
                                                            : width / layout->scales.column_span;
    uint64_t row_bytes =
        td_max(width * layout->codes.bits / layout->codes.row_span / 8, 16 * (groups + 1));
    wide.bottom = td_min(d->ahead.bottom, area.top + AHEAD_BYTES / row_bytes);
    return wide.bottom > area.bottom ? wide : area;
}

static td_status load_window(td_decoder *d, td_plane_id id, td_area area, td_error *err)
{
    const td_plane *plane = &d->input.layout.planes[id];
    if (plane->words_transposed || plane->transposed)
        area = with_ahead(d, area);
    td_window window = td_window_for(&d->input.layout, id, area);
    /* Lines a power of two apart would all compete for one set of the cache. */
    if (plane->words_transposed && window.pitch % (8 * CACHE_LINE) == 0)
        window.pitch += CACHE_LINE;

    td_scratch *memory = &d->memory[id];
    d->input.windows[id] = (td_window){0}; /* which it stays if anything fails */
    TD_TRY(td_scratch_reserve(memory, window.box.height * window.pitch + TD_WINDOW_PADDING, err));
    if (plane->words_transposed)
        TD_TRY(read_transposed(memory->data, window.pitch, d, id, window.box, err));
    else
        TD_TRY(read_box(memory->data, window.pitch, d, id, window.box, err));
    /* The index was checked once already, but the file may have been written to since. */
    if (id == TD_PLANE_GROUP_INDEX)
        TD_TRY(check_groups(&(index_summary){0}, d->weight, memory->data, window.box.byte / 4,
                            window.box.width / 4, err));
    window.data = memory->data;
    d->input.windows[id] = window;
    return TD_OK;
}

static bool contains(const td_area *outer, td_area inner)
{
    return outer->top <= inner.top && inner.bottom <= outer->bottom && outer->left <= inner.left &&
           inner.right <= outer->right;
}

static td_status load_windows(td_decoder *d, td_area area, td_error *err)
{
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++)
        if (td_plane_exists(&d->input.layout.planes[id]) &&
            !contains(&d->input.windows[id].area, area))
            TD_TRY(load_window(d, id, area, err));
    return TD_OK;
}

/* ---- The decoder ---- */

td_status td_decoder_open(td_decoder *d, const td_weight *weight, const td_model *model,
                          td_source *source, td_pool *pool, td_error *err)
{
    (void)err;
    if (d->weight == weight)
        return TD_OK;
    d->weight = weight;
    d->model = model;
    d->source = source;
    d->pool = pool;
    d->input = (td_quant_input){.layout = weight->layout};
    if (weight->index_state != TD_INDEX_SHUFFLED) /* the same values, and faster */
        d->input.layout.group_index = (td_plane){0};
    return TD_OK;
}

uint64_t td_decoder_memory(const td_weight *weight)
{
    const td_quant_layout *layout = &weight->layout;
    uint64_t codes = layout->codes.transposed ? AHEAD_BYTES : AREA_VALUES;
    return td_min(codes, layout->rows * layout->columns) + AREA_VALUES;
}

void td_decoder_free(td_decoder *d)
{
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++)
        free(d->memory[id].data);
    free(d->file_lines.data);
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
    const td_kernels *kernels = td_pool_kernels(jobs->decoder->pool);
    uint64_t width = jobs->area.right - jobs->area.left;
    size_t end = td_min((index + 1) * JOB_VALUES, jobs->count);
    for (size_t at = index * JOB_VALUES, count; at < end; at += count) {
        count = td_min(end - at, width - at % width);
        td_quant_decode(jobs->dst + at * TD_TARGET_BYTES(jobs->to), kernels, &jobs->decoder->input,
                        jobs->to, jobs->area.top + at / width, jobs->area.left + at % width, count);
    }
}

/* The run is cut into areas: the end of one row, some whole rows, and the start of another. */
td_status td_decoder_read(uint8_t *dst, td_decoder *d, td_target to, uint64_t first, size_t count,
                          td_error *err)
{
    uint64_t columns = d->input.layout.columns;
    while (count) {
        uint64_t row = first / columns, column = first % columns, most = td_min(count, AREA_VALUES);
        td_area area = {row, row + 1, column, td_min(columns, column + most)};
        if (!column && most >= columns)
            area.bottom = row + most / columns;
        TD_TRY(load_windows(d, area, err));

        area_jobs jobs = {d, dst, to, area, (area.bottom - area.top) * (area.right - area.left)};
        td_pool_run(d->pool, decode_job, &jobs, td_ceil_div(jobs.count, JOB_VALUES));
        dst += jobs.count * TD_TARGET_BYTES(to);
        first += jobs.count;
        count -= jobs.count;
    }
    return TD_OK;
}
