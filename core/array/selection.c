#include "core/array/selection.h"

#include <inttypes.h>

#include "core/base/util.h"

/* ---- Parsing ---- */

static size_t count_fields(td_text list)
{
    size_t count = 0;
    for (td_text field; td_text_next(&field, &list, ',');)
        count++;
    return count;
}

static bool parse_subscript(td_subscript *item, td_text text)
{
    *item = (td_subscript){TD_SUBSCRIPT_ELLIPSIS, 0, INT64_MAX, 1};
    if (td_text_is(td_text_trim(text), "..."))
        return true;
    bool is_index = !memchr(text.data, ':', text.length);
    item->kind = is_index ? TD_SUBSCRIPT_INDEX : TD_SUBSCRIPT_RANGE;
    int64_t *numbers[] = {&item->start, &item->stop, &item->step};
    size_t count = 0;
    for (td_text field; td_text_next(&field, &text, ':'); count++) {
        field = td_text_trim(field);
        if (count == TD_COUNT(numbers) ||
            ((field.length || is_index) && !td_parse_i64(numbers[count], field)))
            return false;
    }
    return true;
}

td_status td_parse_slice(td_selection *selection, td_text text, td_arena *arena, td_error *err)
{
    size_t count = count_fields(text), ellipses = 0;
    td_subscript *item = td_arena_alloc(arena, count * sizeof *item);
    if (!item)
        return td_fail_memory(err);
    *selection = (td_selection){TD_SELECT_SLICE, .subscripts = item, .count = count};
    for (td_text field; td_text_next(&field, &text, ','); item++) {
        if (!parse_subscript(item, field))
            return td_fail(err, TD_INVALID_PARAMETER,
                           "slice: '%.*s' is not a 64-bit index, start:stop[:step] or '...'; write "
                           "it as in NumPy, such as slice=0:16,128:256",
                           TD_SHOW(field));
        if (item->step <= 0)
            return td_fail(err, TD_INVALID_PARAMETER, "slice: the step in '%.*s' must be positive",
                           TD_SHOW(field));
        ellipses += item->kind == TD_SUBSCRIPT_ELLIPSIS;
    }
    if (ellipses > 1)
        return td_fail(err, TD_INVALID_PARAMETER, "slice: '...' may stand only once");
    return TD_OK;
}

td_status td_parse_rows(td_selection *selection, td_text text, td_arena *arena, td_error *err)
{
    size_t count = count_fields(text);
    int64_t *row = td_arena_alloc(arena, count * sizeof *row);
    if (!row)
        return td_fail_memory(err);
    *selection = (td_selection){TD_SELECT_ROWS, .rows = row, .count = count};
    for (td_text field; td_text_next(&field, &text, ','); row++)
        if (!td_parse_i64(row, td_text_trim(field)))
            return td_fail(err, TD_INVALID_PARAMETER,
                           "rows: '%.*s' is not a 64-bit index; list them as rows=5,9,2, or use "
                           "slice= for a run",
                           TD_SHOW(field));
    return TD_OK;
}

bool td_parse_fraction(td_shard *shard, td_text text)
{
    td_text part;
    td_text_next(&part, &text, '/');
    return text.data && td_parse_u64(&shard->part, part) && td_parse_u64(&shard->parts, text) &&
           shard->parts > 0;
}

td_status td_parse_shard(td_selection *selection, td_text text, td_text axis, td_error *err)
{
    *selection = (td_selection){.kind = TD_SELECT_SHARD};
    td_shard *shard = &selection->shard;
    if (!td_parse_fraction(shard, text))
        return td_fail(err, TD_INVALID_PARAMETER,
                       "shard: '%.*s' is not PART/PARTS with PARTS above 0, such as shard=3/8",
                       TD_SHOW(text));
    if (axis.data && !td_parse_i64(&selection->axis, axis))
        return td_fail(err, TD_INVALID_PARAMETER, "axis: '%.*s' is not a whole number",
                       TD_SHOW(axis));
    if (shard->part >= shard->parts)
        return td_fail(err, TD_OUT_OF_BOUNDS,
                       "shard %" PRIu64 " is out of bounds; parts count from 0 to %" PRIu64,
                       shard->part, shard->parts - 1);
    return TD_OK;
}

/* ---- Applying ---- */

static void narrow(td_region *r, size_t axis, uint64_t start, uint64_t count, uint64_t step)
{
    td_walk *walk = &r->walk;
    if (r->ranges)
        r->ranges[axis] = (td_axis_range){start, count, count > 1 ? step : 1};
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

static uint64_t clamp_end(int64_t given, uint64_t size)
{
    if (given >= 0)
        return td_min((uint64_t)given, size);
    return size - td_min(0 - (uint64_t)given, size);
}

static td_status apply_slice(td_region *r, const td_selection *selection, td_error *err)
{
    const td_subscript *end = selection->subscripts + selection->count;
    size_t named = 0, axis = 0, kept = 0, ndim = r->ndim;
    for (const td_subscript *item = selection->subscripts; item < end; item++)
        named += item->kind != TD_SUBSCRIPT_ELLIPSIS;
    if (named > ndim)
        return td_fail(err, TD_OUT_OF_BOUNDS, "slice has %zu indices, but the tensor has %zu %s",
                       named, ndim, ndim == 1 ? "axis" : "axes");

    for (const td_subscript *item = selection->subscripts; item < end; item++) {
        if (item->kind == TD_SUBSCRIPT_ELLIPSIS) {
            for (size_t i = named; i < ndim; i++)
                r->shape[kept++] = r->walk.axes[axis++].count;
            continue;
        }
        uint64_t size = r->walk.axes[axis].count, start, count = 1;
        if (item->kind == TD_SUBSCRIPT_RANGE) {
            start = clamp_end(item->start, size);
            uint64_t stop = td_max(start, clamp_end(item->stop, size));
            r->shape[kept++] = count = td_ceil_div(stop - start, (uint64_t)item->step);
        } else if (!find_index(&start, item->start, size)) {
            return fail_index(item->start, axis, size, err);
        }
        narrow(r, axis++, start, count, (uint64_t)item->step);
    }
    while (axis < ndim)
        r->shape[kept++] = r->walk.axes[axis++].count;
    r->ndim = kept;
    return TD_OK;
}

static td_status apply_rows(td_region *r, const td_selection *selection, td_arena *arena,
                            td_error *err)
{
    if (!r->ndim)
        return td_fail(err, TD_OUT_OF_BOUNDS, "a scalar has no rows; leave rows= out");
    size_t count = selection->count;
    uint64_t *rows = td_arena_alloc(arena, count * sizeof *rows);
    if (!rows)
        return td_fail_memory(err);

    bool consecutive = true;
    for (size_t i = 0; i < count; i++) {
        if (!find_index(&rows[i], selection->rows[i], r->shape[0]))
            return fail_index(selection->rows[i], 0, r->shape[0], err);
        consecutive &= i == 0 || rows[i] == rows[i - 1] + 1;
    }
    r->shape[0] = count;
    if (consecutive) {
        narrow(r, 0, count ? rows[0] : 0, count, 1);
        return TD_OK;
    }
    for (size_t i = 0; i < count; i++)
        rows[i] *= r->walk.axes[0].stride;
    r->ranges = NULL;
    r->walk.starts = rows;
    r->walk.start_count = count;
    r->walk.axes[0].count = 1;
    return TD_OK;
}

static td_status apply_shard(td_region *r, const td_selection *selection, td_error *err)
{
    uint64_t axis, parts = selection->shard.parts;
    if (!find_index(&axis, selection->axis, r->ndim))
        return td_fail(err, TD_OUT_OF_BOUNDS,
                       "axis %" PRId64 " is out of bounds for a tensor of rank %zu",
                       selection->axis, r->ndim);
    if (r->shape[axis] % parts != 0)
        return td_fail(err, TD_UNEVEN_SHARD,
                       "axis %" PRIu64 " has size %" PRIu64 ", which does not divide into %" PRIu64
                       " equal parts; use slice= for uneven ones",
                       axis, r->shape[axis], parts);
    r->shape[axis] /= parts;
    narrow(r, axis, selection->shard.part * r->shape[axis], r->shape[axis], 1);
    return TD_OK;
}

td_status td_select(td_region *region, const td_array *array, const td_selection *selection,
                    td_arena *arena, td_error *err)
{
    const uint64_t *strides = td_gather_strides(array);
    *region =
        (td_region){.input = strides ? array->inputs[0] : array,
                    .shape = td_arena_copy(arena, array->shape, array->ndim * sizeof(uint64_t)),
                    .ndim = array->ndim};
    if (!region->shape || !td_walk_init(&region->walk, array->shape, strides, array->ndim, arena))
        return td_fail_memory(err);
    if (array->ops->slice && !(region->ranges = td_whole_ranges(arena, array)))
        return td_fail_memory(err);
    if (selection->kind == TD_SELECT_SLICE)
        TD_TRY(apply_slice(region, selection, err));
    else if (selection->kind == TD_SELECT_ROWS)
        TD_TRY(apply_rows(region, selection, arena, err));
    else if (selection->kind == TD_SELECT_SHARD)
        TD_TRY(apply_shard(region, selection, err));

    uint64_t elements = 1;
    for (size_t axis = 0; axis < region->ndim; axis++)
        if (!td_mul_size(&elements, elements, region->shape[axis]) || elements > TD_MAX_ELEMENTS)
            return td_fail(err, TD_RESULT_TOO_LARGE,
                           "the result's size overflows; ask for fewer rows");
    td_walk_simplify(&region->walk);
    return TD_OK;
}
