/* An array times one scale, or times one for each part, such as each expert of a stack. */
#include "core/array/weights.h"
#include "core/base/util.h"

enum { STEP_VALUES = 64 * 1024 };

/* The buffer aligns the values, and the last conversion makes all NaNs alike. */
static td_status read_scaled(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                             td_reach reach, td_error *err)
{
    const td_array *array = node->array;
    const td_kernels *kernels = td_pool_kernels(node->reader->engine->pool);
    td_scratch *buffer = &node->buffers[0];
    td_target to = td_target_of(array->dtype);
    for (size_t step; count; dst += step * TD_TARGET_BYTES(to), first += step, count -= step) {
        uint64_t part = td_array_elements(array) / td_array_elements(array->inputs[1]);
        step = td_min(td_min(count, STEP_VALUES), part - first % part);
        float scale;
        TD_TRY(
            td_node_read((uint8_t *)&scale, &node->inputs[1], first / part, 1, (td_reach){0}, err));
        TD_TRY(td_scratch_reserve(buffer, step * sizeof(float), err));
        TD_TRY(td_node_read(buffer->data, &node->inputs[0], first, step, reach, err));
        kernels->quant.multiply((float *)(void *)buffer->data, step, scale);
        kernels->convert[TD_F32][to](dst, buffer->data, step);
    }
    return TD_OK;
}

static void add_cost(td_cost *cost, const td_array *array)
{
    size_t step_bytes = td_min(td_array_elements(array), STEP_VALUES) * sizeof(float);
    cost->memory = td_cost_memory(cost, step_bytes) + step_bytes;
    cost->per_byte = 0;
    cost->converts = true;
}

const td_array *td_scale_parts(const td_context *context, const td_array *input,
                               const td_array *scales)
{
    static const td_array_ops ops = {"scale_parts", .buffer_count = 1,
                                     read_scaled,   td_array_hash_converter,
                                     add_cost,      .with_dtype = td_array_retyped};
    const td_array *inputs[] = {td_as_f32(context, input), td_as_f32(context, scales)};
    if (!input)
        return NULL;
    return td_array_new(context->arena, sizeof(td_array),
                        (td_array){&ops, TD_F32, input->ndim, 2, input->shape, inputs, 0});
}
