#include "core/form/minus_one.h"

#include "core/array/nodes.h"

static td_status read_elements(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                               td_reach reach, td_error *err)
{
    TD_TRY(td_node_read(dst, &node->inputs[0], first, count, reach, err));
    for (float value; count--; dst += sizeof value) {
        memcpy(&value, dst, sizeof value);
        value -= 1;
        memcpy(dst, &value, sizeof value);
    }
    return TD_OK;
}

const td_array *td_minus_one(const td_context *context, const td_array *input)
{
    static const td_array_ops ops = {"minus_one", .read = read_elements,
                                     .hash = td_array_hash_nothing};
    if (!(input = td_as_f32(context, input)))
        return NULL;
    return td_array_new(context->arena, sizeof(td_array),
                        (td_array){&ops, TD_F32, input->ndim, .shape = input->shape,
                                   .inputs = &input, .input_count = 1});
}
