/* An array as another dtype. */
#include "core/array/nodes.h"
#include "core/base/util.h"

typedef struct convert {
    td_array array;
    td_conversion conversion;
} convert;

/* Reads on this thread, so that a slow disk holds up no worker, and then converts on the pool. */
static td_status convert_blocks(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                                td_reach reach, td_error *err)
{
    td_conversion conversion = ((const convert *)node->array)->conversion;
    td_pool *pool = node->reader->engine->pool;
    td_scratch *buffer = &node->buffers[0];
    size_t in_bytes = td_dtypes[conversion.from].block_bytes;
    size_t out_bytes = td_converted_block_bytes(conversion.from, conversion.to);
    size_t max_step = td_pool_chunk_bytes(pool, conversion.device) / td_max(in_bytes, out_bytes);
    for (size_t done = 0, step; done < count; done += step) {
        step = td_min(count - done, max_step);
        TD_TRY(td_scratch_reserve(buffer, step * in_bytes, err));
        TD_TRY(td_node_read(buffer->data, &node->inputs[0], first + done, step, reach, err));
        td_pool_convert(pool, conversion, dst + done * out_bytes, buffer->data, step);
    }
    return TD_OK;
}

/* The elements may begin and end inside a block of the input. */
static td_status read_elements(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                               td_reach reach, td_error *err)
{
    size_t size = td_dtypes[node->array->dtype].block_bytes;
    size_t each = td_dtypes[node->inputs[0].array->dtype].block_elements;
    reach.end = td_ceil_div(reach.end, each);
    for (size_t step; count; dst += step * size, first += step, count -= step) {
        size_t skip = first % each;
        if (skip || count < each) {
            uint8_t block[TD_MAX_BLOCK_ELEMENTS * sizeof(double)];
            step = td_min(count, each - skip);
            TD_TRY(convert_blocks(block, node, first / each, 1, reach, err));
            memcpy(dst, block + skip * size, step * size);
        } else {
            step = count / each * each;
            TD_TRY(convert_blocks(dst, node, first / each, count / each, reach, err));
        }
    }
    return TD_OK;
}

static void add_cost(td_cost *cost, const td_array *array)
{
    td_conversion conversion = ((const convert *)array)->conversion;
    td_cost_include(cost, (td_cost){.device = conversion.device});
    cost->per_byte = (cost->per_byte + 1) * td_dtypes[conversion.from].block_bytes /
                     (double)td_converted_block_bytes(conversion.from, conversion.to);
}

static const td_array_ops ops = {"convert", .buffer_count = 1, .read = read_elements,
                                 .hash = td_array_hash_converter, .cost = add_cost};

const td_array *td_convert(const td_context *context, const td_array *input, td_dtype dtype,
                           td_device device, uint64_t elements)
{
    if (!input || input->dtype == dtype)
        return input;
    if (td_array_converts_itself(input)) {
        const td_array *own = input->ops->with_dtype(context->arena, input, dtype);
        if (own != input)
            return own;
    }
    convert *made = td_array_new(context->arena, sizeof *made,
                                 (td_array){&ops, dtype, .ndim = input->ndim, .shape = input->shape,
                                            .inputs = &input, .input_count = 1});
    if (!made)
        return NULL;
    made->conversion = (td_conversion){input->dtype, td_target_of(dtype), device};
    td_pool_choose_device(&made->conversion, context->engine->pool,
                          elements / td_dtypes[input->dtype].block_elements);
    return &made->array;
}
