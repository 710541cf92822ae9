#include "core/array/walk.h"

#include <stdlib.h>
#include <string.h>

#include "core/base/util.h"

/* Reading through a gap costs less than another system call up to about 8 KiB. */
enum { MAX_GAP_BYTES = 8 * 1024, MAX_SPAN_BYTES = 256 * 1024 };

bool td_walk_init(td_walk *walk, const uint64_t *shape, const uint64_t *strides, size_t ndim,
                  td_arena *arena)
{
    *walk = (td_walk){td_arena_alloc(arena, sizeof(uint64_t)), 1,
                      td_arena_alloc(arena, ndim * sizeof(td_axis)), ndim};
    if (!walk->starts || !walk->axes)
        return false;
    for (uint64_t dense = 1; ndim-- > 0; dense *= shape[ndim])
        walk->axes[ndim] = (td_axis){shape[ndim], strides ? strides[ndim] : dense};
    return true;
}

void td_walk_simplify(td_walk *walk)
{
    size_t kept = 0;
    for (size_t i = 0; i < walk->ndim; i++) {
        td_axis axis = walk->axes[i];
        if (axis.count == 1)
            continue;
        if (kept && walk->axes[kept - 1].stride == axis.count * axis.stride)
            axis.count *= walk->axes[--kept].count;
        walk->axes[kept++] = axis;
    }
    walk->ndim = kept;
}

bool td_walk_is_run(const td_walk *walk)
{
    return walk->start_count == 1 &&
           (walk->ndim == 0 || (walk->ndim == 1 && walk->axes[0].stride == 1));
}

bool td_walk_is_crosswise(const td_walk *walk)
{
    if (walk->ndim == 0)
        return false;
    uint64_t last = walk->axes[walk->ndim - 1].stride, low = UINT64_MAX, high = 0;
    for (size_t i = 0; i + 1 < walk->ndim; i++)
        if (walk->axes[i].stride && walk->axes[i].stride < last)
            return true;
    for (size_t i = 0; i < walk->start_count; i++) {
        low = td_min(low, walk->starts[i]);
        high = td_max(high, walk->starts[i]);
    }
    return low < high && high - low < last;
}

bool td_walk_in_blocks(td_walk *walk, uint64_t block_elements)
{
    if (block_elements == 1)
        return true;
    if (walk->ndim == 0)
        return false;
    td_axis *last = &walk->axes[walk->ndim - 1];
    bool whole = last->stride == 1 && last->count % block_elements == 0;
    for (const td_axis *axis = walk->axes; axis < last; axis++)
        whole &= axis->stride % block_elements == 0;
    for (size_t i = 0; i < walk->start_count; i++)
        whole &= walk->starts[i] % block_elements == 0;
    if (!whole)
        return false;

    last->count /= block_elements;
    for (td_axis *axis = walk->axes; axis < last; axis++)
        axis->stride /= block_elements;
    for (size_t i = 0; i < walk->start_count; i++)
        walk->starts[i] /= block_elements;
    td_walk_simplify(walk);
    return true;
}

/* One of the walk's starts: where its items lie in the source, and where they go in the result. */
typedef struct pick {
    uint64_t from, to;
} pick;

/* One side of a box of items. A box lists its sides by falling stride in the source. */
typedef struct side {
    uint64_t count, from_stride, to_stride;
    /* Or NULL. If set, the layers lie at these places, in rising order, and not at even steps.
     * from_stride is then the distance from the first to the last, which orders the side. */
    const pick *picks;
} side;

static uint64_t from_of(const side *s, uint64_t layer)
{
    return s->picks ? s->picks[layer].from - s->picks[0].from : layer * s->from_stride;
}

static uint64_t to_of(const side *s, uint64_t layer)
{
    return s->picks ? s->picks[layer].to : layer * s->to_stride;
}

static bool is_contiguous(const side *s)
{
    return s->from_stride == 1 && s->to_stride == 1;
}

static inline void copy_line(uint8_t *dst, const uint8_t *src, const side *s, size_t count,
                             size_t size)
{
    size_t to_step = s->to_stride * size, from_step = s->from_stride * size;
    for (size_t i = 0; i < count; i++)
        memcpy(dst + i * to_step, src + i * from_step, size);
}

/* Copies layers [first, first + count) of a box. `src` holds the first of those. */
static void scatter(uint8_t *dst, const uint8_t *src, const side *box, size_t ndim, uint64_t first,
                    uint64_t count, size_t size)
{
    if (ndim > 1 || box->picks) {
        for (uint64_t i = first; i < first + count; i++) {
            uint8_t *to = dst + to_of(box, i) * size;
            const uint8_t *from = src + (from_of(box, i) - from_of(box, first)) * size;
            if (ndim > 1)
                scatter(to, from, box + 1, ndim - 1, 0, box[1].count, size);
            else
                memcpy(to, from, size);
        }
        return;
    }
    dst += to_of(box, first) * size;
    if (is_contiguous(box))
        memcpy(dst, src, count * size);
    else if (size == 2) /* constant sizes make each copy one instruction */
        copy_line(dst, src, box, count, 2);
    else if (size == 4)
        copy_line(dst, src, box, count, 4);
    else
        copy_line(dst, src, box, count, size);
}

/* How many layers of a side, from `first` on, lie close enough together for one read. Each layer
 * spans `layer_span` items of the source. */
static uint64_t layers_in_one_read(const side *s, uint64_t first, uint64_t layer_span, size_t size)
{
    uint64_t room = MAX_SPAN_BYTES / size - layer_span,
             max_step = layer_span + MAX_GAP_BYTES / size;
    if (!s->picks && s->from_stride > max_step)
        return 1;
    if (!s->picks)
        return td_min(s->count - first, s->from_stride ? room / s->from_stride + 1 : UINT64_MAX);
    uint64_t end = first + 1;
    while (end < s->count && s->picks[end].from - s->picks[end - 1].from <= max_step &&
           s->picks[end].from - s->picks[first].from <= room)
        end++;
    return end - first;
}

/* How many items of the source the box spans; 0 if it is better read in parts. */
static uint64_t span_of(const side *box, size_t ndim, size_t size)
{
    if (ndim == 0)
        return 1;
    if (ndim == 1 && is_contiguous(box) && box->count * size > MAX_GAP_BYTES)
        return 0; /* a long run is read straight into its place */
    uint64_t layer_span = span_of(box + 1, ndim - 1, size);
    if (!layer_span || layers_in_one_read(box, 0, layer_span, size) < box->count)
        return 0;
    return from_of(box, box->count - 1) + layer_span;
}

static td_status read_box(uint8_t *dst, const td_items *items, uint64_t from, const side *box,
                          size_t ndim, td_error *err)
{
    if (ndim == 0 || (ndim == 1 && is_contiguous(box)))
        return items->read(items->context, dst, from, ndim ? box->count : 1, err);

    size_t size = items->item_bytes;
    uint64_t layer_span = span_of(box + 1, ndim - 1, size);
    for (uint64_t i = 0, layers; i < box->count; i += layers) {
        layers = layer_span ? layers_in_one_read(box, i, layer_span, size) : 1;
        uint64_t at = from + from_of(box, i);
        if (layers == 1) {
            TD_TRY(read_box(dst + to_of(box, i) * size, items, at, box + 1, ndim - 1, err));
            continue;
        }
        uint64_t span = from_of(box, i + layers - 1) - from_of(box, i) + layer_span;
        TD_TRY(td_scratch_reserve(items->span, MAX_SPAN_BYTES, err));
        TD_TRY(items->read(items->context, items->span->data, at, span, err));
        scatter(dst, items->span->data, box, ndim, i, layers, size);
    }
    return TD_OK;
}

static void add_side(side *box, size_t *ndim, side added)
{
    if (added.count == 1)
        return;
    size_t at = (*ndim)++;
    for (; at > 0 && box[at - 1].from_stride <= added.from_stride; at--)
        box[at] = box[at - 1];
    box[at] = added;
}

/* Reads whole layers of the `outer` side, each of which has these axes. Not inlined: its caller
 * recurses, and `box` is large. */
__attribute__((noinline)) static td_status read_layers(uint8_t *dst, const td_items *items,
                                                       uint64_t from, side outer,
                                                       const td_axis *axes, size_t ndim,
                                                       td_error *err)
{
    side box[TD_MAX_RANK + 1];
    size_t sides = 0;
    for (uint64_t to_stride = 1; ndim-- > 0; to_stride *= axes[ndim].count)
        add_side(box, &sides, (side){axes[ndim].count, axes[ndim].stride, to_stride, NULL});
    add_side(box, &sides, outer);
    return read_box(dst, items, from, box, sides, err);
}

static uint64_t count_items(const td_axis *axes, size_t ndim)
{
    uint64_t count = 1;
    for (size_t i = 0; i < ndim; i++)
        count *= axes[i].count;
    return count;
}

/* A range is the end of one layer, some whole layers, and the start of another. */
static td_status read_range(uint8_t *dst, const td_items *items, uint64_t from, const td_axis *axes,
                            size_t ndim, uint64_t first, uint64_t count, td_error *err)
{
    if (ndim == 0)
        return items->read(items->context, dst, from, 1, err);
    uint64_t layer = count_items(axes + 1, ndim - 1);
    while (count) {
        uint64_t at = from + first / layer * axes->stride, skip = first % layer, step;
        if (skip || count < layer) {
            step = td_min(count, layer - skip);
            TD_TRY(read_range(dst, items, at, axes + 1, ndim - 1, skip, step, err));
        } else {
            step = count / layer * layer;
            side outer = {count / layer, axes->stride, layer, NULL};
            TD_TRY(read_layers(dst, items, at, outer, axes + 1, ndim - 1, err));
        }
        dst += step * items->item_bytes;
        first += step;
        count -= step;
    }
    return TD_OK;
}

static int pick_order(const void *left, const void *right)
{
    const pick *a = left, *b = right;
    return (a->from > b->from) - (a->from < b->from);
}

/* Reads everything that `count` of the starts lead to, in one pass over the source. */
static td_status read_starts(uint8_t *dst, const td_walk *walk, const td_items *items, size_t first,
                             size_t count, td_error *err)
{
    pick *picks = malloc(count * sizeof *picks);
    if (!picks)
        return td_fail_memory(err);
    uint64_t each = count_items(walk->axes, walk->ndim);
    for (size_t i = 0; i < count; i++)
        picks[i] = (pick){walk->starts[first + i], i * each};
    qsort(picks, count, sizeof *picks, pick_order);
    side starts = {count, picks[count - 1].from - picks[0].from, 0, picks};
    td_status status = read_layers(dst, items, picks[0].from, starts, walk->axes, walk->ndim, err);
    free(picks);
    return status;
}

td_status td_walk_gather(uint8_t *dst, const td_walk *walk, const td_items *items, uint64_t first,
                         size_t count, td_error *err)
{
    uint64_t each = count_items(walk->axes, walk->ndim);
    for (size_t step; count; dst += step * items->item_bytes, first += step, count -= step) {
        if (first % each == 0 && count / each > 1) {
            step = count / each * each;
            TD_TRY(read_starts(dst, walk, items, first / each, count / each, err));
        } else {
            step = td_min(count, each - first % each);
            TD_TRY(read_range(dst, items, walk->starts[first / each], walk->axes, walk->ndim,
                              first % each, step, err));
        }
    }
    return TD_OK;
}

uint64_t td_walk_memory(const td_walk *walk)
{
    return td_walk_is_run(walk) ? 0 : MAX_SPAN_BYTES + 2 * walk->start_count * sizeof(pick);
}
