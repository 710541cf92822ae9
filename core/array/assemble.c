/* A tensor of a distributed checkpoint, read from its pieces. They are not inputs, since a reader
 * opens every input, and there may be thousands. Each read looks up the few that it needs.
 *
 * If a tensor is cut into columns, every row crosses every piece. So rows are read ahead into a
 * window, which takes one read of each piece. */
#include "core/array/nodes.h"
#include "core/base/util.h"
#include "core/formats/piece.h"
#include "core/model/tiling.h"

enum {
    STAGE_BYTES = 256 * 1024,   /* of one read of a piece, before its runs are spread out */
    LONG_RUN_BYTES = 32 * 1024, /* such a run is read straight into its place */
    WINDOW_BYTES_PER_PIECE = 512 * 1024,
    MIN_WINDOW_BYTES = 1 << 20,
    MAX_WINDOW_BYTES = 16 << 20,
    AHEAD_FACTOR = 16, /* the window holds at most this many times what has been used */
};
enum { SPAN_BUFFER, STAGE_BUFFER, WINDOW_BUFFER, BUFFER_COUNT };

typedef struct assemble {
    td_array array;
    const td_model *model;
    const td_tensor *tensor;
} assemble;

/* Some columns of the tensor. Positions in a band count only its own elements. */
typedef struct band {
    uint64_t left, width;
} band;

typedef struct assemble_state {
    band band;
    uint64_t window_first, window_count;
    uint64_t streak_first, streak_end; /* what the latest reads have covered, going forwards */
} assemble_state;

/* A part of the tensor, and what to do with each piece under it. */
typedef struct box {
    const assemble *of;
    td_status (*visit)(const struct box *box, td_piece *piece, td_error *err);
    td_node *node;
    uint8_t *dst; /* for the box's elements, in row-major order */
    uint64_t low[TD_MAX_RANK], high[TD_MAX_RANK];
} box;

static size_t element_bytes(const td_array *array)
{
    return td_dtypes[array->dtype].block_bytes;
}

static uint64_t columns_of(const td_array *array)
{
    return array->shape[array->ndim - 1];
}

static const td_file *file_of(const box *b, const td_piece *piece)
{
    return td_model_file_of(b->of->model, &piece->part);
}

/* ---- Finding pieces ---- */

static td_status visit_tile(const box *b, const td_tile *tile, td_error *err)
{
    if (!tile->count)
        return b->visit(b, tile->piece, err);
    size_t first = 0;
    for (size_t end = tile->count; end - first > 1;) {
        size_t middle = first + (end - first) / 2;
        if (tile->tiles[middle].start <= b->low[tile->axis])
            first = middle;
        else
            end = middle;
    }
    for (size_t i = first; i < tile->count && tile->tiles[i].start < b->high[tile->axis]; i++)
        TD_TRY(visit_tile(b, &tile->tiles[i], err));
    return TD_OK;
}

/* Visits a range of a band as a few boxes, each as large as its position allows. */
static td_status visit_range(box *b, band columns, uint64_t first, uint64_t count, td_error *err)
{
    const td_array *array = &b->of->array;
    size_t last = array->ndim - 1u;
    while (count) {
        uint64_t index = first, taken = 1;
        bool can_grow = true;
        for (size_t axis = array->ndim; axis-- > 0;) {
            uint64_t size = axis == last ? columns.width : array->shape[axis], at = index % size;
            uint64_t layers = can_grow ? td_min(size - at, count / taken) : 1;
            b->low[axis] = at + (axis == last ? columns.left : 0);
            b->high[axis] = b->low[axis] + layers;
            can_grow &= layers == size;
            taken *= layers;
            index /= size;
        }
        TD_TRY(visit_tile(b, b->of->tensor->extra->tiling, err));
        if (b->dst)
            b->dst += taken * element_bytes(array);
        first += taken;
        count -= taken;
    }
    return TD_OK;
}

static band band_of(const td_array *array, td_reach reach)
{
    return reach.right ? (band){reach.left, reach.right - reach.left}
                       : (band){0, columns_of(array)};
}

/* How many of the band's elements come before this element of the tensor. */
static uint64_t position_in(band columns, const td_array *array, uint64_t element)
{
    uint64_t column = td_max(element % columns_of(array), columns.left);
    return element / columns_of(array) * columns.width +
           td_min(column - columns.left, columns.width);
}

/* ---- Reading one piece ---- */

typedef struct source {
    td_reader *reader;
    const td_file *file;
    size_t element_bytes;
    td_piece_data data;
} source;

static td_status read_source(void *context, uint8_t *dst, uint64_t first, size_t count,
                             td_error *err)
{
    const source *s = context;
    TD_TRY(td_check_cancelled(&s->reader->cancel, err));
    return td_open_files_read(dst, &s->reader->files, s->file,
                              s->data.offset + first * s->element_bytes, count * s->element_bytes,
                              err);
}

/* A piece's record is read when it is first needed, so that indexing need not seek to each. */
static td_status locate(source *s, td_piece *piece, td_error *err)
{
    s->data.offset = piece->data_offset;
    s->data.has_strides = false;
    if (s->data.offset)
        return TD_OK;
    int fd;
    TD_TRY(td_open_files_get(&fd, &s->reader->files, s->file, err));
    td_status status = td_piece_locate(&s->data, piece, s->file, fd, err);
    TD_TRY(td_open_files_check(&s->reader->files, err));
    if (status == TD_OK && !s->data.has_strides)
        piece->data_offset = s->data.offset;
    return status;
}

static uint64_t offset_of_run(const td_walk *runs, uint64_t run)
{
    uint64_t offset = runs->starts[0];
    for (size_t axis = runs->ndim; axis-- > 1; run /= runs->axes[axis].count)
        offset += run % runs->axes[axis].count * runs->axes[axis].stride;
    return runs->ndim ? offset + run * runs->axes[0].stride : offset;
}

/* Copies `count` elements from a walk over the piece to a walk over the box. */
static td_status copy(const box *b, source *s, const td_walk *from, td_walk to, uint64_t count,
                      td_error *err)
{
    size_t size = s->element_bytes;
    td_items items = {read_source, s, size, &b->node->buffers[SPAN_BUFFER]};
    uint64_t run = to.ndim && to.axes[to.ndim - 1].stride == 1 ? to.axes[--to.ndim].count : 1;
    uint64_t runs = count / run, run_bytes = run * size;
    if (runs == 1 || run_bytes >= LONG_RUN_BYTES) {
        for (uint64_t i = 0; i < runs; i++)
            TD_TRY(td_walk_gather(b->dst + offset_of_run(&to, i) * size, from, &items, i * run, run,
                                  err));
        return TD_OK;
    }
    td_scratch *stage = &b->node->buffers[STAGE_BUFFER];
    TD_TRY(td_scratch_reserve(stage, STAGE_BYTES, err));
    for (uint64_t done = 0, step; done < runs; done += step) {
        step = td_min(runs - done, STAGE_BYTES / run_bytes);
        TD_TRY(td_walk_gather(stage->data, from, &items, done * run, step * run, err));
        for (uint64_t i = 0; i < step; i++)
            memcpy(b->dst + offset_of_run(&to, done + i) * size, stage->data + i * run_bytes,
                   run_bytes);
    }
    return TD_OK;
}

static td_status read_piece(const box *b, td_piece *piece, td_error *err)
{
    source s = {b->node->reader, file_of(b, piece), .element_bytes = element_bytes(&b->of->array)};
    TD_TRY(locate(&s, piece, err));

    size_t ndim = piece->part.ndim;
    td_axis from_axes[TD_MAX_RANK], to_axes[TD_MAX_RANK];
    td_walk from = {&(uint64_t){0}, 1, from_axes, ndim}, to = {&(uint64_t){0}, 1, to_axes, ndim};
    uint64_t count = 1, dense = 1, to_stride = 1;
    for (size_t axis = ndim; axis-- > 0;) {
        uint64_t start = piece->start[axis], low = td_max(start, b->low[axis]);
        uint64_t layers = td_min(start + piece->part.shape[axis], b->high[axis]) - low;
        from_axes[axis] = (td_axis){layers, s.data.has_strides ? s.data.strides[axis] : dense};
        to_axes[axis] = (td_axis){layers, to_stride};
        from.starts[0] += (low - start) * from_axes[axis].stride;
        to.starts[0] += (low - b->low[axis]) * to_stride;
        count *= layers;
        dense *= piece->part.shape[axis];
        to_stride *= b->high[axis] - b->low[axis];
    }
    td_walk_simplify(&from);
    td_walk_simplify(&to);
    return copy(b, &s, &from, to, count, err);
}

/* ---- The array ---- */

static td_status read_band(uint8_t *dst, td_node *node, band columns, uint64_t first, size_t count,
                           td_error *err)
{
    box b = {(const assemble *)node->array, read_piece, node, .dst = dst};
    return visit_range(&b, columns, first, count, err);
}

static uint64_t interleaved_in(const td_array *array)
{
    return ((const assemble *)array)->tensor->extra->tiling->interleaved;
}

static uint64_t window_bytes(const td_array *array)
{
    uint64_t wanted = td_max(interleaved_in(array) * WINDOW_BYTES_PER_PIECE, MIN_WINDOW_BYTES);
    return td_min(td_min(wanted, MAX_WINDOW_BYTES), array->bytes);
}

/* Like the kernel's read-ahead, the window grows only while reads follow each other closely. So a
 * few scattered rows cost no more than themselves. */
static td_status read_by_window(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                                uint64_t end, td_error *err)
{
    assemble_state *state = node->state;
    td_scratch *window = &node->buffers[WINDOW_BUFFER];
    size_t size = element_bytes(node->array);
    if (first - state->streak_end > 4 * count)
        state->streak_first = first;
    state->streak_end = first + count;
    uint64_t ahead = td_min(AHEAD_FACTOR * (state->streak_end - state->streak_first),
                            window_bytes(node->array) / size);
    for (size_t step; count; dst += step * size, first += step, count -= step) {
        if (first - state->window_first >= state->window_count) {
            size_t wanted = td_min(end - first, ahead);
            if (wanted <= count || first == state->streak_first)
                return read_band(dst, node, state->band, first, count, err);
            /* If it ended within a row, the next window would visit each piece twice. */
            size_t spare = (first + wanted) % state->band.width;
            wanted -= first + wanted < end && wanted >= count + spare ? spare : 0;
            state->window_count = 0;
            TD_TRY(td_scratch_reserve(window, wanted * size, err));
            TD_TRY(read_band(window->data, node, state->band, first, wanted, err));
            state->window_first = first;
            state->window_count = wanted;
        }
        step = td_min(count, state->window_count - (first - state->window_first));
        memcpy(dst, window->data + (first - state->window_first) * size, step * size);
    }
    return TD_OK;
}

static td_status read_elements(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                               td_reach reach, td_error *err)
{
    const td_array *array = node->array;
    assemble_state *state = node->state;
    band all = {0, columns_of(array)}, columns = band_of(array, reach);
    uint64_t column = first % all.width;
    if (column < reach.left || column + count > reach.right || reach.right > all.width)
        columns = all;
    if (columns.width == all.width && interleaved_in(array) <= TD_MAX_OPEN_FILES)
        return read_band(dst, node, all, first, count, err);

    if (columns.left != state->band.left || columns.width != state->band.width)
        *state = (assemble_state){.band = columns};
    uint64_t end = td_min(reach.end, td_array_elements(array));
    return read_by_window(dst, node, position_in(columns, array, first), count,
                          position_in(columns, array, end), err);
}

static void hash_origin(td_hash *hash, const td_array *array)
{
    const assemble *a = (const assemble *)array;
    td_hash_bytes(hash, a->model->revision, TD_TAG_DIGITS);
    td_hash_bytes(hash, a->model->id, strlen(a->model->id) + 1);
    td_hash_field(hash, a->tensor->name, a->tensor->name_length);
}

static void add_cost(td_cost *cost, const td_array *array)
{
    cost->memory += window_bytes(array) + 2 * STAGE_BYTES; /* a walk's span is as large */
}

static const td_array_ops ops = {"assemble",  sizeof(assemble_state), BUFFER_COUNT, read_elements,
                                 hash_origin, .cost = add_cost};

const td_array *td_assemble(td_arena *arena, const td_model *model, const td_tensor *tensor)
{
    assemble *made =
        td_array_new(arena, sizeof *made,
                     (td_array){&ops, tensor->dtype, .ndim = tensor->ndim, .shape = tensor->shape});
    if (made)
        *made = (assemble){made->array, model, tensor};
    return (td_array *)made;
}

bool td_is_assembled(const td_array *array)
{
    return array->ops == &ops;
}

static td_status verify_piece(const box *b, td_piece *piece, td_error *err)
{
    return td_file_verify(file_of(b, piece), err);
}

td_status td_assemble_verify(const td_array *array, uint64_t first, td_reach reach, td_error *err)
{
    box b = {(const assemble *)array, .visit = verify_piece};
    band columns = band_of(array, reach);
    first = position_in(columns, array, first);
    return visit_range(&b, columns, first, position_in(columns, array, reach.end) - first, err);
}
