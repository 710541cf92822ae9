#include "core/view/output.h"

#include "core/base/util.h"

static bool is_packed(const td_tensor *tensor)
{
    return tensor->flags & TD_TENSOR_PACKED;
}

static td_status check_conversion(const td_tensor *tensor, td_dtype source, td_dtype wanted,
                                  td_error *err)
{
    if (wanted == source || td_can_convert(source, td_target_of(wanted)))
        return TD_OK;
    if (!td_can_convert(source, TD_TO_F32))
        return td_fail(err, TD_UNSUPPORTED_DTYPE,
                       "tensord cannot convert %s; leave dtype= out to get the stored bytes",
                       td_tensor_dtype_name(tensor));
    return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                   "%s to %s is refused because it could lose values; ask for f64, or leave dtype= "
                   "out",
                   td_tensor_is_decoded(tensor) ? "a quantized weight"
                                                : td_tensor_dtype_name(tensor),
                   td_dtypes[wanted].name);
}

bool td_tensor_is_convertible(const td_model *model, const td_tensor *tensor)
{
    td_error unused;
    const td_weight *weight;
    if (td_weight_of(&weight, model, tensor, &unused) != TD_OK)
        return false;
    if (weight)
        return td_weight_check(weight, model, &unused) == TD_OK;
    return is_packed(tensor) || td_can_convert(tensor->dtype, TD_TO_F32);
}

/* Swaps a quantized weight's stored and decoded tensors, so that it is never cast bare. */
static td_status choose_tensor(const td_tensor **tensor, const td_model *model, const td_query *ask,
                               td_error *err)
{
    if (ask->dtype == TD_DTYPE_UNKNOWN) {
        *tensor = td_stored_tensor(*tensor);
        return TD_OK;
    }
    const td_weight *weight;
    TD_TRY(td_weight_of(&weight, model, *tensor, err));
    if (!weight)
        return TD_OK;
    TD_TRY(td_weight_check(weight, model, err));
    *tensor = &weight->tensor;
    return TD_OK;
}

static bool is_whole(const td_output *output)
{
    return output->selection.elements == td_tensor_elements(output->tensor) &&
           td_walk_is_run(&output->selection.walk);
}

static td_status plan_stored(td_output *output, td_error *err)
{
    const td_tensor *tensor = output->tensor;
    const td_dtype_info *type = &td_dtypes[tensor->dtype];
    td_walk *walk = &output->selection.walk;
    output->bytes =
        td_ceil_div(output->selection.elements, type->block_elements) * type->block_bytes;

    if (is_whole(output) && (is_packed(tensor) || output->selection.elements)) {
        /* Whole, it may end in a part of a block, or have blocks that only its importer knows. */
        output->bytes = tensor->bytes;
        if (walk->ndim)
            walk->axes[0].count = td_ceil_div(walk->axes[0].count, type->block_elements);
    } else if (is_packed(tensor)) {
        return td_fail(err, TD_DTYPE_REQUIRED,
                       "%s is served as stored only whole; add dtype=f32 "
                       "to select from its values",
                       output->dtype_name);
    } else if (output->bytes && !td_walk_in_blocks(walk, type->block_elements)) {
        return td_fail(err, TD_DTYPE_REQUIRED,
                       "the selection cuts through %s blocks of %u elements; select whole blocks%s",
                       type->name, type->block_elements,
                       td_can_convert(tensor->dtype, TD_TO_F32) ? ", or add dtype=f32, f16 or bf16"
                                                                : "");
    }
    output->is_extent =
        td_walk_is_run(walk) && !(tensor->flags & (TD_TENSOR_BIG_ENDIAN | TD_TENSOR_STAGED));
    output->extent_offset = tensor->offset + walk->starts[0] * type->block_bytes;
    return TD_OK;
}

static void plan_converted(td_output *output, td_device device, td_pool *pool)
{
    uint32_t block_elements = td_dtypes[output->source].block_elements;
    uint64_t elements = output->selection.elements;
    output->bytes = elements * td_dtypes[output->dtype].block_bytes;
    output->cuts_blocks = !td_walk_in_blocks(&output->selection.walk, block_elements);
    if (output->dtype == output->source || td_tensor_is_decoded(output->tensor))
        return; /* the CPU decodes quantized weights, whichever device is asked for */

    /* Cut blocks are decoded a few at a time, which no device does faster than the CPU. */
    if (output->cuts_blocks && device == TD_DEVICE_AUTO)
        device = TD_DEVICE_CPU;
    output->conversion = (td_conversion){output->source, td_target_of(output->dtype), device};
    td_pool_choose_device(&output->conversion, pool, elements / block_elements);
}

td_status td_output_plan(td_output *output, const td_model *model, const td_tensor *tensor,
                         const td_query *ask, td_pool *pool, td_arena *arena, td_error *err)
{
    TD_TRY(choose_tensor(&tensor, model, ask, err));
    *output = (td_output){.tensor = tensor,
                          .dtype = tensor->dtype,
                          .dtype_name = td_tensor_dtype_name(tensor),
                          .source = is_packed(tensor) ? TD_F32 : tensor->dtype,
                          .conversion.device = TD_DEVICE_CPU};
    if (output->source == TD_DTYPE_UNKNOWN)
        return td_fail(err, TD_UNSUPPORTED_DTYPE,
                       "its type %s%s is not supported; the model's other tensors are served, and "
                       "the files route has the raw file",
                       output->dtype_name,
                       tensor->flags & TD_TENSOR_BIG_ENDIAN ? " (big-endian)" : "");
    TD_TRY(td_select(&output->selection, tensor, &ask->selector, arena, err));
    TD_TRY(td_pool_check_device(pool, ask->device, err));

    if (ask->dtype != TD_DTYPE_UNKNOWN) {
        bool applies = !ask->reals_only || td_dtype_is_real(output->source);
        TD_TRY(
            check_conversion(tensor, output->source, applies ? ask->dtype : output->source, err));
        if (applies) {
            output->dtype = ask->dtype;
            output->dtype_name = td_dtypes[ask->dtype].name;
        }
    }
    if (!td_output_is_converted(output))
        return plan_stored(output, err);
    plan_converted(output, ask->device, pool);
    return TD_OK;
}

void td_output_hash(td_hash *hash, const td_output *output)
{
    const td_selection *selection = &output->selection;
    const td_walk *walk = &selection->walk;
    td_hash_field(hash, output->tensor->name, output->tensor->name_length);
    td_hash_field(hash, output->dtype_name, strlen(output->dtype_name));
    td_hash_field(hash, selection->shape, selection->ndim * sizeof *selection->shape);
    td_hash_field(hash, walk->starts, walk->start_count * sizeof *walk->starts);
    td_hash_field(hash, walk->axes, walk->ndim * sizeof *walk->axes);
    td_hash_u64(hash, output->cuts_blocks);
    td_hash_u64(hash, td_tensor_is_decoded(output->tensor));
    td_hash_u64(hash, TD_CONVERTER_VERSION);
}
