/* compressed-tensors. Its config_groups name their layers by module class or by Python's regular
 * expressions, so every group is tried instead, and those that fit the shapes must agree. */
#include "core/base/util.h"
#include "core/quant/layer.h"
#include "kernels/number.h"

static td_status read_spans(td_plane *scales, const td_layer *layer, const json_t *settings,
                            td_error *err)
{
    int64_t group = td_quant_number(settings, "group_size");
    const char *implied = group > 0 ? "group" : group == -1 ? "channel" : "tensor";
    const char *strategy = td_quant_text(settings, "strategy", implied);
    const json_t *block = json_object_get(settings, "block_structure");
    json_int_t rows = json_integer_value(json_array_get(block, 0));
    json_int_t columns = json_integer_value(json_array_get(block, 1));

    scales->row_span = 1;
    scales->column_span = TD_WHOLE;
    if (strcmp(strategy, "tensor") == 0) {
        scales->row_span = TD_WHOLE;
    } else if (strcmp(strategy, "group") == 0 && group > 0) {
        scales->column_span = (uint64_t)group;
    } else if (strcmp(strategy, "block") == 0 && rows > 0 && columns > 0) {
        scales->row_span = td_min((uint64_t)rows, layer->weight.layout.matrix_rows);
        scales->column_span = (uint64_t)columns;
    } else if (strcmp(strategy, "channel") != 0) {
        return td_refuse(err, "its strategy '%.40s' is unknown, or lacks its size", strategy);
    }
    return TD_OK;
}

/* The scales' spans, the zero points and the order of the groups. */
static td_status describe_groups(td_layer *layer, const json_t *settings, td_error *err)
{
    td_weight *weight = &layer->weight;
    td_quant_layout *layout = &weight->layout;
    TD_TRY(read_spans(&layout->scales, layer, settings, err));
    const td_tensor *index = td_layer_optional(layer, "weight_g_idx");
    if (index) {
        TD_TRY(td_expect(index, TD_I32, 1, err));
        td_set_plane(weight, TD_PLANE_GROUP_INDEX, index, TD_WHOLE, 1);
    } else if (td_quant_is_set(json_object_get(settings, "actorder")) &&
               !td_matches_any(td_quant_text(settings, "actorder", ""), "weight static")) {
        return td_refuse(err, "actorder reorders its groups, and it has no weight_g_idx");
    }

    const td_tensor *zeros = td_layer_optional(layer, "weight_zero_point");
    bool is_symmetric = !json_is_false(json_object_get(settings, "symmetric"));
    if (!zeros)
        return is_symmetric ? TD_OK : td_refuse(err, "it is asymmetric, and has no zero points");
    td_set_plane(weight, TD_PLANE_ZEROS, zeros, layout->scales.row_span,
                 layout->scales.column_span);
    if (zeros->dtype == TD_I8 || td_is_fp8(zeros->dtype))
        return TD_OK;
    if (zeros->dtype != TD_I32 || layout->codes.dtype || is_symmetric || layer->ndim != 2)
        return td_refuse(err, "'%.200s' is in a layout that tensord does not know", zeros->name);
    layout->zeros.dtype = TD_DTYPE_UNKNOWN;
    layout->zeros.bits = layout->codes.bits;
    layout->zeros.packing = layout->codes.packing;
    layout->zeros.transposed = layout->zeros.words_transposed = true;
    layout->zero_offset = 0; /* these zero points have the same offset as the codes */
    return TD_OK;
}

static td_status describe_bytes(td_layer *layer, const json_t *settings, td_error *err)
{
    td_dtype codes = layer->stored->dtype;
    if (layer->is_renamed || (codes != TD_I8 && !td_is_fp8(codes)))
        return td_refuse(err, "its format is for a weight of I8 or FP8");
    if (!td_matches_any(td_quant_text(settings, "type", "int"), "int float"))
        return td_refuse(err, "its config group's type is neither int nor float");
    layer->weight.scheme = codes == TD_I8 ? "int8" : "fp8";
    if (!td_ends_with(layer->clue->name, "_scale"))
        return td_refuse(err, "'%.200s' is no name of compressed-tensors", layer->clue->name);
    TD_TRY(td_describe_bytes(layer, codes, layer->clue, err));
    return describe_groups(layer, settings, err);
}

static td_status read_shape(td_layer *layer, td_error *err)
{
    const td_tensor *shape, *stored = layer->stored;
    uint8_t sizes[8 * TD_MAX_RANK];
    TD_TRY(td_layer_require(&shape, layer, "weight_shape", err));
    TD_TRY(td_expect(shape, shape->dtype == TD_I32 ? TD_I32 : TD_I64, 1, err));
    TD_TRY(td_layer_read(sizes, sizeof sizes, layer, shape, err));
    bool agrees = td_tensor_elements(shape) == stored->ndim;
    uint64_t size = 0;
    for (size_t axis = 0; agrees && axis < stored->ndim; axis++) {
        size =
            shape->dtype == TD_I32 ? td_load_u32(sizes + 4 * axis) : td_load_u64(sizes + 8 * axis);
        agrees = axis + 1 == stored->ndim || size == stored->shape[axis];
    }
    if (!agrees || !size)
        return td_refuse(err, "'%.200s' does not agree with its shape", shape->name);
    return td_layer_shape(layer, stored->ndim - 1u, size, err);
}

static td_status describe_packed(td_layer *layer, const json_t *settings, td_error *err)
{
    td_weight *weight = &layer->weight;
    const td_tensor *scales, *stored = layer->stored;
    int64_t bits = td_quant_number(settings, "num_bits");
    if (bits < 1 || bits > 8 || strcmp(td_quant_text(settings, "type", "int"), "int") != 0)
        return td_refuse(err, "its config group is not of integers of 1 to 8 bits");
    TD_TRY(td_expect(stored, TD_I32, 2, err));
    TD_TRY(read_shape(layer, err));
    TD_TRY(td_layer_require(&scales, layer, "weight_scale", err));
    TD_TRY(td_expect_float(scales, err));
    weight->scheme = "compressed-tensors";
    td_set_fields(weight, TD_PLANE_CODES, stored, (unsigned)bits, 1);
    td_set_plane(weight, TD_PLANE_SCALES, scales, 1, 1);
    weight->layout.zero_offset = (float)(1 << (bits - 1));

    /* Before version 0.18, codes did not straddle words. The row's length shows which. */
    uint64_t words = stored->shape[stored->ndim - 1];
    if (32 % bits && words == td_ceil_div(weight->layout.columns, (uint64_t)(32 / bits))) {
        if (words == td_ceil_div(weight->layout.columns * (uint64_t)bits, 32))
            return td_refuse(err, "its width fits both ways of packing %d-bit codes", (int)bits);
        weight->layout.codes.packing = TD_PACK_WHOLE_WORDS;
    }
    return describe_groups(layer, settings, err);
}

static td_status describe_by_group(td_layer *layer, const json_t *group, td_error *err)
{
    const char *common = td_quant_text(layer->config->settings, "format", "");
    const char *format = td_quant_text(group, "format", common);
    const json_t *settings = json_object_get(group, "weights");
    const td_tensor *scales;
    if (strcmp(format, "float-quantized") == 0 || strcmp(format, "int-quantized") == 0 ||
        strcmp(format, "naive-quantized") == 0) {
        TD_TRY(describe_bytes(layer, settings, err));
    } else if (!layer->is_renamed && strcmp(format, "mxfp8-quantized") == 0) {
        TD_TRY(td_describe_mxfp8(layer, layer->clue, err));
    } else if (layer->is_renamed && strcmp(format, "pack-quantized") == 0) {
        TD_TRY(describe_packed(layer, settings, err));
    } else if (layer->is_renamed && strcmp(format, "nvfp4-pack-quantized") == 0) {
        TD_TRY(td_describe_nvfp4(layer, "weight_global_scale", TD_LAST_DIVIDE, err));
    } else if (layer->is_renamed && strcmp(format, "mxfp4-pack-quantized") == 0) {
        layer->weight.scheme = "mxfp4";
        TD_TRY(td_layer_require(&scales, layer, "weight_scale", err));
        TD_TRY(td_describe_fp4(layer, scales, TD_F8_E8M0, 32, err));
    } else {
        return td_refuse(err, "tensord does not know such a tensor in the format '%.40s'", format);
    }
    return td_layer_fit(layer, err);
}

static bool decode_alike(const td_quant_layout *a, const td_quant_layout *b)
{
    return a->codes.bits == b->codes.bits && a->codes.packing == b->codes.packing &&
           td_min(a->scales.row_span, a->rows) == td_min(b->scales.row_span, b->rows) &&
           td_min(a->scales.column_span, a->columns) == td_min(b->scales.column_span, b->columns);
}

/* Without config groups, the format and the shapes may still be enough. */
static td_status describe_without_groups(td_layer *layer, td_error *err)
{
    if (!layer->is_renamed && td_tensor_elements(layer->clue) > 1) {
        json_t *by_rows = json_pack("{s{ss}}", "weights", "strategy", "channel");
        td_status status = by_rows ? describe_by_group(layer, by_rows, err) : td_fail_memory(err);
        json_decref(by_rows);
        return status;
    }
    return describe_by_group(layer, NULL, err);
}

td_status td_describe_compressed(td_layer *layer, td_error *err)
{
    if (!td_method_is(layer, "compressed-tensors"))
        return td_refuse_method(layer, "compressed-tensors", err);
    layer->is_renamed = layer->clue == layer->stored;

    json_t *groups = json_object_get(layer->config->settings, "config_groups"), *group;
    if (!json_object_size(groups))
        return describe_without_groups(layer, err);

    const td_layer initial = *layer;
    const char *name;
    td_status status = td_refuse(err, "none of the config_groups quantizes weights");
    json_object_foreach(groups, name, group)
    {
        if (!json_is_object(json_object_get(group, "weights")))
            continue;
        td_layer candidate = initial;
        td_status tried = describe_by_group(&candidate, group, err);
        if (tried != TD_OK && tried != TD_NEEDS_SCALES)
            return tried;
        if (tried == TD_OK && status == TD_OK &&
            !decode_alike(&layer->weight.layout, &candidate.weight.layout))
            return td_refuse(err, "two config_groups fit it, '%.60s' and another, and they differ",
                             name);
        if (tried == TD_OK) {
            *layer = candidate;
            status = TD_OK;
        }
    }
    return status;
}
