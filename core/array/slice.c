/* Parts of arrays, for the kinds that pass a selection on to their inputs. */
#include "core/array/nodes.h"
#include "core/base/util.h"

td_axis_range *td_whole_ranges(td_arena *arena, const td_array *array)
{
    td_axis_range *ranges = array ? td_arena_alloc(arena, array->ndim * sizeof *ranges) : NULL;
    for (size_t axis = 0; ranges && axis < array->ndim; axis++)
        ranges[axis] = (td_axis_range){0, array->shape[axis], 1};
    return ranges;
}

const td_array *td_slice(const td_context *context, const td_array *input,
                         const td_axis_range *ranges)
{
    if (!input || !ranges)
        return NULL;
    size_t ndim = input->ndim, whole_axes = 0;
    while (whole_axes < ndim && ranges[whole_axes].count == input->shape[whole_axes])
        whole_axes++;
    if (whole_axes == ndim)
        return input;
    if (input->ops->slice)
        return input->ops->slice(context, input, ranges);

    const uint64_t *strides = td_gather_strides(input);
    uint64_t *shape = td_arena_alloc(context->arena, ndim * sizeof *shape);
    td_walk walk;
    if (!shape || !td_walk_init(&walk, input->shape, strides, ndim, context->arena))
        return NULL;
    for (size_t axis = 0; axis < ndim; axis++) {
        walk.starts[0] += ranges[axis].start * walk.axes[axis].stride;
        walk.axes[axis].count = shape[axis] = ranges[axis].count;
        walk.axes[axis].stride *= ranges[axis].step;
    }
    td_walk_simplify(&walk);
    if (strides)
        input = input->inputs[0];
    if (!td_walk_in_blocks(&walk, td_dtypes[input->dtype].block_elements))
        input = td_as_f32(context, input);
    return td_gather(context->arena, input, &walk, shape, ndim);
}

const td_array *td_slice_axis(const td_context *context, const td_array *input, size_t axis,
                              td_axis_range range)
{
    if (!input || range.count == input->shape[axis])
        return input;
    td_axis_range *ranges = td_whole_ranges(context->arena, input);
    if (ranges)
        ranges[axis] = range;
    return td_slice(context, input, ranges);
}

const td_array *td_reshape(td_arena *arena, const td_array *input, const uint64_t *shape,
                           size_t ndim)
{
    if (!input || td_shapes_equal(input->shape, input->ndim, shape, ndim))
        return input;
    td_walk walk;
    shape = td_arena_copy(arena, shape, ndim * sizeof *shape);
    if (!shape || !td_walk_init(&walk, shape, NULL, ndim, arena))
        return NULL;
    td_walk_simplify(&walk);
    return td_gather(arena, input, &walk, shape, ndim);
}
