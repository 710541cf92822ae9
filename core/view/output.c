#include "core/view/output.h"

static td_status check_conversion(const td_entry *entry, td_dtype source, td_dtype wanted,
                                  td_error *err)
{
    if (wanted == source || td_can_convert(source, td_target_of(wanted)))
        return TD_OK;
    const char *stored = td_tensor_dtype_name(entry->stored);
    if (!td_can_convert(source, TD_TO_F32))
        return td_fail(err, TD_UNSUPPORTED_DTYPE,
                       "tensord cannot convert %s; leave dtype= out to get the stored bytes",
                       stored);
    return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                   "%s to %s is refused because it could lose values; ask for f64, or leave dtype= "
                   "out",
                   entry->weight ? "a quantized weight" : stored, td_dtypes[wanted].name);
}

static td_status fail_cut_blocks(const td_entry *entry, td_dtype dtype, td_error *err)
{
    if (dtype == TD_DTYPE_UNKNOWN)
        return td_fail(err, TD_DTYPE_REQUIRED,
                       "%s is served as stored only whole; add dtype=f32 to select from its values",
                       td_tensor_dtype_name(entry->stored));
    return td_fail(err, TD_DTYPE_REQUIRED,
                   "the selection cuts through %s blocks of %u elements; select whole blocks%s",
                   td_dtypes[dtype].name, td_dtypes[dtype].block_elements,
                   td_can_convert(dtype, TD_TO_F32) ? ", or add dtype=f32, f16 or bf16" : "");
}

/* Replaces *array by a region of it, in `dtype`. Whole blocks are gathered before they are
 * converted, so that no others are converted. Blocks that are cut must be converted first. */
static td_status gather_region(const td_array **array, const td_context *context,
                               const td_entry *entry, td_region *region, td_dtype dtype,
                               td_error *err)
{
    const td_array *input = region->input;
    td_walk *walk = &region->walk;
    uint64_t elements = td_shape_elements(region->shape, region->ndim);
    uint32_t block_elements = td_dtypes[input->dtype].block_elements;
    if (region->ranges && elements) {
        input = td_convert(context, td_slice(context, input, region->ranges), dtype);
        *array = td_reshape(context->arena, input, region->shape, region->ndim);
        return TD_OK;
    }
    bool is_whole = elements == td_array_elements(*array) && td_walk_is_run(walk);
    bool has_whole_blocks = td_walk_in_blocks(walk, block_elements);

    if (dtype == input->dtype) {
        if (!is_whole && (dtype == TD_DTYPE_UNKNOWN || (elements && !has_whole_blocks)))
            return fail_cut_blocks(entry, dtype, err);
        if (!has_whole_blocks && walk->ndim) /* whole, it may end in a part of a block */
            walk->axes[0].count = td_ceil_div(walk->axes[0].count, block_elements);
    } else if (!has_whole_blocks || td_array_converts_itself(input)) {
        input = td_convert(context, input, dtype);
    }
    *array = td_gather(context->arena, input, walk, region->shape, region->ndim);
    return TD_OK;
}

static bool selects_everything(const td_region *region, const td_array *array)
{
    return region->input == array && td_walk_is_run(&region->walk) &&
           td_shapes_equal(region->shape, region->ndim, array->shape, array->ndim);
}

td_status td_output_plan(td_output *output, const td_context *context, const td_entry *entry,
                         const td_query *query, td_error *err)
{
    const td_tensor *stored = entry->stored;
    bool as_numbers = query->dtype != TD_DTYPE_UNKNOWN || entry->values;
    if (as_numbers)
        TD_TRY(td_entry_check(entry, err));
    bool is_packed = !entry->values && stored->flags & TD_TENSOR_PACKED;
    if (entry->needs_dtype && query->dtype == TD_DTYPE_UNKNOWN)
        return td_fail(err, TD_DTYPE_REQUIRED,
                       "its values are computed from %s, which cannot hold them; add dtype=f32, "
                       "f16 or bf16",
                       entry->weight ? "a quantized weight" : td_tensor_dtype_name(stored));
    if (is_packed && !as_numbers && !td_tensor_is_extent(stored))
        return td_fail(err, TD_DTYPE_REQUIRED,
                       "this %s has strides, so only its values are served; add dtype=f32",
                       td_tensor_dtype_name(stored));
    td_dtype source = is_packed ? TD_F32 : entry->dtype;
    if (source == TD_DTYPE_UNKNOWN)
        return td_fail(err, TD_UNSUPPORTED_DTYPE,
                       "its type %s%s is not supported; the model's other tensors are served, and "
                       "the files route has the raw file",
                       td_tensor_dtype_name(stored),
                       stored->flags & TD_TENSOR_BIG_ENDIAN ? " (big-endian)" : "");
    const td_array *array = as_numbers ? td_entry_values(context->arena, entry)
                                       : td_stored(context->arena, entry->model, stored);
    if (!array)
        return td_fail_memory(err);

    td_region region;
    bool selects = query->selection.kind != TD_SELECT_ALL;
    if (selects)
        TD_TRY(td_select(&region, array, &query->selection, context->arena, err));
    td_dtype dtype = entry->dtype;
    if (query->dtype != TD_DTYPE_UNKNOWN && (!query->reals_only || td_dtype_is_real(source))) {
        TD_TRY(check_conversion(entry, source, query->dtype, err));
        dtype = query->dtype;
    }

    if (selects && !selects_everything(&region, array))
        TD_TRY(gather_region(&array, context, entry, &region, dtype, err));
    array = td_convert(context, array, dtype);
    *output = (td_output){entry->name, array, stored, source};
    return array ? TD_OK : td_fail_memory(err);
}
