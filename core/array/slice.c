/* Parts of arrays, for the kinds that pass a selection on to their inputs. */
#include "core/array/nodes.h"
#include "core/base/util.h"

td_span *td_whole_spans(td_arena *arena, const td_array *array)
{
    td_span *spans = array ? td_arena_alloc(arena, array->ndim * sizeof *spans) : NULL;
    for (size_t axis = 0; spans && axis < array->ndim; axis++)
        spans[axis] = (td_span){0, array->shape[axis], 1};
    return spans;
}

const td_array *td_slice(const td_context *context, const td_array *input, const td_span *spans)
{
    if (!input || !spans)
        return NULL;
    size_t ndim = input->ndim, whole_axes = 0;
    while (whole_axes < ndim && spans[whole_axes].count == input->shape[whole_axes])
        whole_axes++;
    if (whole_axes == ndim)
        return input;
    if (input->ops->slice)
        return input->ops->slice(context, input, spans);

    const uint64_t *strides = td_gather_strides(input);
    uint64_t *shape = td_arena_alloc(context->arena, ndim * sizeof *shape);
    td_walk walk;
    if (!shape || !td_walk_init(&walk, input->shape, strides, ndim, context->arena))
        return NULL;
    for (size_t axis = 0; axis < ndim; axis++) {
        walk.starts[0] += spans[axis].start * walk.axes[axis].stride;
        walk.axes[axis].count = shape[axis] = spans[axis].count;
        walk.axes[axis].stride *= spans[axis].step;
    }
    td_walk_simplify(&walk);
    if (strides)
        input = input->inputs[0];
    if (!td_walk_in_blocks(&walk, td_dtypes[input->dtype].block_elements))
        input = td_as_f32(context, input);
    return td_gather(context->arena, input, &walk, shape, ndim);
}

const td_array *td_slice_axis(const td_context *context, const td_array *input, size_t axis,
                              td_span span)
{
    if (!input || span.count == input->shape[axis])
        return input;
    td_span *spans = td_whole_spans(context->arena, input);
    if (spans)
        spans[axis] = span;
    return td_slice(context, input, spans);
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
