#include "core/array/walk.h"

#include <stdlib.h>
#include <string.h>

#include "core/base/util.h"

/* Reading through a gap costs less than another system call up to about 8 KiB. */
enum { MAX_GAP_BYTES = 8 * 1024 };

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

/* One side of a box of items. Boxes list their sides by falling stride in the source. */
typedef struct side {
    uint64_t count, from_stride, to_stride;
} side;

static bool is_contiguous(const side *s)
{
    return s->from_stride == 1 && s->to_stride == 1;
}

static inline void copy_line(uint8_t *dst, const uint8_t *src, const side *s, size_t size)
{
    size_t to_step = s->to_stride * size, from_step = s->from_stride * size;
    for (size_t i = 0, count = s->count; i < count; i++)
        memcpy(dst + i * to_step, src + i * from_step, size);
}

static void scatter(uint8_t *dst, const uint8_t *src, const side *box, size_t ndim, size_t size)
{
    if (ndim > 1)
        for (size_t i = 0; i < box->count; i++)
            scatter(dst + i * box->to_stride * size, src + i * box->from_stride * size, box + 1,
                    ndim - 1, size);
    else if (is_contiguous(box))
        memcpy(dst, src, box->count * size);
    else if (size == 2) /* constant sizes make each copy one instruction */
        copy_line(dst, src, box, 2);
    else if (size == 4)
        copy_line(dst, src, box, 4);
    else
        copy_line(dst, src, box, size);
}

/* How many items the box spans in the source; 0 if its runs are better read one by one. */
static uint64_t dense_span(const side *box, size_t ndim, size_t size)
{
    uint64_t span = 1, widest = MAX_GAP_BYTES / size;
    if (ndim > 1 && is_contiguous(&box[ndim - 1]) && box[ndim - 1].count > widest)
        return 0;
    while (ndim-- > 0) {
        if (box[ndim].from_stride > span + widest)
            return 0;
        span += (box[ndim].count - 1) * box[ndim].from_stride;
    }
    return span;
}

static td_status read_box(uint8_t *dst, const td_items *items, uint64_t from, side *box,
                          size_t ndim, td_error *err)
{
    size_t size = items->item_bytes, room = TD_WINDOW_BYTES / size;
    if (ndim == 0 || (ndim == 1 && is_contiguous(box)))
        return items->read(items->context, dst, from, ndim ? box->count : 1, err);

    uint64_t span = dense_span(box, ndim, size);
    if (span && span <= room) {
        TD_TRY(td_scratch_reserve(items->window, TD_WINDOW_BYTES, err));
        TD_TRY(items->read(items->context, items->window->data, from, span, err));
        scatter(dst, items->window->data, box, ndim, size);
        return TD_OK;
    }

    /* Too large or too sparse: cut the outermost side into as many layers as fit the window. */
    uint64_t count = box->count, layer_span = span - (count - 1) * box->from_stride;
    uint64_t layers = span && layer_span <= room ? (room - layer_span) / box->from_stride + 1 : 1;
    td_status status = TD_OK;
    for (uint64_t i = 0; i < count && status == TD_OK; i += layers) {
        box->count = td_min(layers, count - i);
        size_t flat = box->count == 1;
        status = read_box(dst + i * box->to_stride * size, items, from + i * box->from_stride,
                          box + flat, ndim - flat, err);
    }
    box->count = count;
    return status;
}

/* Reads `count` whole layers of these axes. Not inlined: its caller recurses, and `box` is large.
 */
__attribute__((noinline)) static td_status read_layers(uint8_t *dst, const td_items *items,
                                                       uint64_t from, const td_axis *axes,
                                                       size_t ndim, uint64_t count, td_error *err)
{
    side box[TD_MAX_RANK];
    size_t sides = 0;
    for (uint64_t to_stride = 1; ndim-- > 0; to_stride *= axes[ndim].count) {
        side s = {ndim ? axes[ndim].count : count, axes[ndim].stride, to_stride};
        if (s.count == 1)
            continue;
        size_t at = sides++;
        for (; at > 0 && box[at - 1].from_stride <= s.from_stride; at--)
            box[at] = box[at - 1];
        box[at] = s;
    }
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
        uint64_t at = from + first / layer * axes->stride, skip = first % layer, taken;
        if (skip || count < layer) {
            taken = td_min(count, layer - skip);
            TD_TRY(read_range(dst, items, at, axes + 1, ndim - 1, skip, taken, err));
        } else {
            taken = count / layer * layer;
            TD_TRY(read_layers(dst, items, at, axes, ndim, count / layer, err));
        }
        dst += taken * items->item_bytes;
        first += taken;
        count -= taken;
    }
    return TD_OK;
}

td_status td_walk_gather(uint8_t *dst, const td_walk *walk, const td_items *items, uint64_t first,
                         size_t count, td_error *err)
{
    uint64_t each = count_items(walk->axes, walk->ndim);
    while (count) {
        size_t taken = td_min(count, each - first % each);
        TD_TRY(read_range(dst, items, walk->starts[first / each], walk->axes, walk->ndim,
                          first % each, taken, err));
        dst += taken * items->item_bytes;
        first += taken;
        count -= taken;
    }
    return TD_OK;
}
