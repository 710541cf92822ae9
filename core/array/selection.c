#include "core/array/selection.h"

#include <inttypes.h>

#include "core/base/util.h"

/* One item of a slice: an index, or start:stop:step. */
typedef struct subscript {
    bool is_index;
    int64_t start, stop, step;
} subscript;

static td_status select_all(td_selection *s, const td_tensor *tensor, td_arena *arena,
                            td_error *err)
{
    size_t ndim = tensor->ndim;
    *s = (td_selection){.shape = td_arena_copy(arena, tensor->shape, ndim * sizeof *s->shape),
                        .ndim = ndim,
                        .walk = {.starts = td_arena_alloc(arena, sizeof(uint64_t)),
                                 .start_count = 1,
                                 .axes = td_arena_alloc(arena, ndim * sizeof(td_axis)),
                                 .ndim = ndim}};
    if (!s->shape || !s->walk.starts || !s->walk.axes)
        return td_fail_memory(err);
    const uint64_t *strides = tensor->extra ? tensor->extra->strides : NULL;
    for (uint64_t dense = 1; ndim-- > 0; dense *= tensor->shape[ndim])
        s->walk.axes[ndim] = (td_axis){tensor->shape[ndim], strides ? strides[ndim] : dense};
    return TD_OK;
}

static void narrow(td_walk *walk, size_t axis, uint64_t start, uint64_t count, uint64_t step)
{
    walk->starts[0] += start * walk->axes[axis].stride;
    walk->axes[axis].count = count;
    if (count > 1)
        walk->axes[axis].stride *= step;
}

/* Resolves an index that may count from the end. */
static bool find_index(uint64_t *index, int64_t given, uint64_t size)
{
    *index = (uint64_t)given + (given < 0 ? size : 0);
    return *index < size;
}

static td_status fail_index(int64_t index, size_t axis, uint64_t size, td_error *err)
{
    return td_fail(err, TD_OUT_OF_BOUNDS,
                   "index %" PRId64 " is out of bounds for axis %zu, whose size is %" PRIu64
                   "; indices count from 0",
                   index, axis, size);
}

/* ---- slice= ---- */

static bool parse_subscript(subscript *item, td_text text)
{
    *item = (subscript){!memchr(text.data, ':', text.length), 0, INT64_MAX, 1};
    int64_t *numbers[] = {&item->start, &item->stop, &item->step};
    size_t count = 0;
    for (td_text field; td_text_next(&field, &text, ':'); count++) {
        field = td_text_trim(field);
        if (count == TD_COUNT(numbers) ||
            ((field.length || item->is_index) && !td_parse_i64(numbers[count], field)))
            return false;
    }
    return true;
}

static uint64_t clamp_end(int64_t given, uint64_t size)
{
    if (given >= 0)
        return td_min((uint64_t)given, size);
    return size - td_min(0 - (uint64_t)given, size);
}

/* Checks the syntax, and counts the items that name an axis. */
static td_status check_slice(size_t *named, td_text slice, td_error *err)
{
    size_t ellipses = 0;
    *named = 0;
    for (td_text text, rest = slice; td_text_next(&text, &rest, ',');) {
        subscript item;
        if (td_text_is(td_text_trim(text), "...")) {
            ellipses++;
            continue;
        }
        if (!parse_subscript(&item, text))
            return td_fail(err, TD_INVALID_PARAMETER,
                           "slice: '%.*s' is not a 64-bit index, start:stop[:step] or '...'; write "
                           "it as in NumPy, such as slice=0:16,128:256",
                           TD_SHOW(text));
        if (item.step <= 0)
            return td_fail(err, TD_INVALID_PARAMETER, "slice: the step in '%.*s' must be positive",
                           TD_SHOW(text));
        ++*named;
    }
    if (ellipses > 1)
        return td_fail(err, TD_INVALID_PARAMETER, "slice: '...' may stand only once");
    return TD_OK;
}

static td_status apply_slice(td_selection *s, td_text slice, td_error *err)
{
    size_t named, axis = 0, kept = 0, ndim = s->ndim;
    TD_TRY(check_slice(&named, slice, err));
    if (named > ndim)
        return td_fail(err, TD_OUT_OF_BOUNDS, "slice has %zu indices, but the tensor has %zu %s",
                       named, ndim, ndim == 1 ? "axis" : "axes");

    for (td_text text; td_text_next(&text, &slice, ',');) {
        subscript item;
        if (!parse_subscript(&item, text)) { /* the ellipsis */
            for (size_t i = named; i < ndim; i++)
                s->shape[kept++] = s->walk.axes[axis++].count;
            continue;
        }
        uint64_t size = s->walk.axes[axis].count, start, count = 1;
        if (!item.is_index) {
            start = clamp_end(item.start, size);
            uint64_t stop = td_max(start, clamp_end(item.stop, size));
            s->shape[kept++] = count = td_ceil_div(stop - start, (uint64_t)item.step);
        } else if (!find_index(&start, item.start, size)) {
            return fail_index(item.start, axis, size, err);
        }
        narrow(&s->walk, axis++, start, count, (uint64_t)item.step);
    }
    while (axis < ndim)
        s->shape[kept++] = s->walk.axes[axis++].count;
    s->ndim = kept;
    return TD_OK;
}

/* ---- rows= ---- */

static td_status apply_rows(td_selection *s, td_text list, td_arena *arena, td_error *err)
{
    size_t count = 0;
    int64_t given;
    for (td_text text, rest = list; td_text_next(&text, &rest, ','); count++)
        if (!td_parse_i64(&given, td_text_trim(text)))
            return td_fail(err, TD_INVALID_PARAMETER,
                           "rows: '%.*s' is not a 64-bit index; list them as rows=5,9,2, or use "
                           "slice= for a run",
                           TD_SHOW(text));
    if (!s->ndim)
        return td_fail(err, TD_OUT_OF_BOUNDS, "a scalar has no rows; leave rows= out");
    uint64_t *rows = td_arena_alloc(arena, count * sizeof *rows), *row = rows;
    if (!rows)
        return td_fail_memory(err);

    bool consecutive = true;
    for (td_text text; td_text_next(&text, &list, ','); row++) {
        td_parse_i64(&given, td_text_trim(text));
        if (!find_index(row, given, s->shape[0]))
            return fail_index(given, 0, s->shape[0], err);
        consecutive &= row == rows || *row == row[-1] + 1;
    }
    s->shape[0] = count;
    if (consecutive) {
        narrow(&s->walk, 0, rows[0], count, 1);
        return TD_OK;
    }
    for (size_t i = 0; i < count; i++)
        rows[i] *= s->walk.axes[0].stride;
    s->walk.starts = rows;
    s->walk.start_count = count;
    s->walk.axes[0].count = 1;
    return TD_OK;
}

/* ---- shard= and axis= ---- */

static td_status apply_shard(td_selection *s, const td_selector *selector, td_error *err)
{
    td_text part_text, parts_text = selector->shard;
    uint64_t part, parts, axis;
    int64_t given = 0;
    td_text_next(&part_text, &parts_text, '/');
    if (!parts_text.data || !td_parse_u64(&part, part_text) || !td_parse_u64(&parts, parts_text) ||
        parts == 0)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "shard: '%.*s' is not PART/PARTS with PARTS above 0, such as shard=3/8",
                       TD_SHOW(selector->shard));
    if (selector->axis.data && !td_parse_i64(&given, selector->axis))
        return td_fail(err, TD_INVALID_PARAMETER, "axis: '%.*s' is not a whole number",
                       TD_SHOW(selector->axis));
    if (part >= parts)
        return td_fail(err, TD_OUT_OF_BOUNDS,
                       "shard %" PRIu64 " is out of bounds; parts count from 0 to %" PRIu64, part,
                       parts - 1);
    if (!find_index(&axis, given, s->ndim))
        return td_fail(err, TD_OUT_OF_BOUNDS,
                       "axis %" PRId64 " is out of bounds for a tensor of rank %zu", given,
                       s->ndim);
    if (s->shape[axis] % parts != 0)
        return td_fail(err, TD_UNEVEN_SHARD,
                       "axis %" PRIu64 " has size %" PRIu64 ", which does not divide into %" PRIu64
                       " equal parts; use slice= for uneven ones",
                       axis, s->shape[axis], parts);
    s->shape[axis] /= parts;
    narrow(&s->walk, axis, part * s->shape[axis], s->shape[axis], 1);
    return TD_OK;
}

td_status td_select(td_selection *selection, const td_tensor *tensor, const td_selector *selector,
                    td_arena *arena, td_error *err)
{
    if (!!selector->slice.data + !!selector->rows.data + !!selector->shard.data > 1)
        return td_fail(err, TD_INVALID_PARAMETER, "give at most one of slice, rows and shard");
    if (selector->axis.data && !selector->shard.data)
        return td_fail(err, TD_INVALID_PARAMETER, "axis needs shard, as in shard=3/8&axis=1");

    TD_TRY(select_all(selection, tensor, arena, err));
    if (selector->slice.data)
        TD_TRY(apply_slice(selection, selector->slice, err));
    if (selector->rows.data)
        TD_TRY(apply_rows(selection, selector->rows, arena, err));
    if (selector->shard.data)
        TD_TRY(apply_shard(selection, selector, err));

    selection->elements = 1;
    for (size_t axis = 0; axis < selection->ndim; axis++)
        if (!td_mul_size(&selection->elements, selection->elements, selection->shape[axis]) ||
            selection->elements > TD_MAX_ELEMENTS)
            return td_fail(err, TD_RESULT_TOO_LARGE,
                           "the result's size overflows; ask for fewer rows");
    td_walk_simplify(&selection->walk);
    return TD_OK;
}
