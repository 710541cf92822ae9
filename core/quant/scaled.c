/* FP8, INT8 and FP4: codes that are numbers already, and only need their scales. */
#include "core/base/util.h"
#include "core/quant/layer.h"

enum { MX_GROUP = 32 };

/* ---- FP8 and INT8, with a scale for the tensor, a row, a group within a row, or a block ---- */

bool td_is_fp8(td_dtype dtype)
{
    return dtype == TD_F8_E4M3 || dtype == TD_F8_E5M2 || dtype == TD_F8_E4M3FNUZ ||
           dtype == TD_F8_E5M2FNUZ;
}

/* A convolution's scale for each output covers all the other axes. */
static void join_inner_axes(td_layer *layer)
{
    td_quant_layout *layout = &layer->weight.layout;
    layout->columns *= layout->rows / layer->shape[0];
    layout->rows = layout->matrix_rows = layer->shape[0];
}

static bool is_one_per_output(const td_layer *layer, const td_tensor *scales)
{
    return layer->ndim > 1 && layer->weight.layout.rows && scales->ndim &&
           scales->shape[0] == layer->shape[0] && td_tensor_elements(scales) == layer->shape[0];
}

static td_status infer_spans(td_layer *layer, td_error *err)
{
    const td_tensor *scales = layer->weight.tensors[TD_PLANE_SCALES];
    td_quant_layout *layout = &layer->weight.layout;
    td_plane *plane = &layout->scales;
    if (td_tensor_elements(scales) == 1)
        return TD_OK;
    if (is_one_per_output(layer, scales)) {
        if (scales->ndim == 1 && layer->shape[0] == layout->columns && !layer->config->method)
            return td_refuse(err, "'%.200s' could be one scale for each row or for each column",
                             scales->name);
        join_inner_axes(layer);
        plane->row_span = 1;
        return TD_OK;
    }

    /* A last group may be partial, and then the shapes do not give the group size. So the size is
     * inferred only if it divides the row exactly and is a power of two. */
    size_t ndim = scales->ndim;
    uint64_t groups = ndim ? scales->shape[ndim - 1] : 0;
    uint64_t size = groups && layout->columns % groups == 0 ? layout->columns / groups : 0;
    if (ndim < 2 || ndim != layer->ndim || scales->shape[ndim - 2] != layout->matrix_rows ||
        !size || (groups > 1 && (size & (size - 1) || plane->bits == 8)))
        return td_refuse(err,
                         "'%.200s' is not one scale for the tensor or for each row, and no "
                         "config.json gives the size of its blocks",
                         scales->name);
    plane->row_span = 1;
    plane->column_span = size;
    return TD_OK;
}

static bool setting_is(const td_layer *layer, const char *key, const char *globs)
{
    return td_matches_any(td_quant_text(layer->config->settings, key, ""), globs);
}

/* Scales that are U8 here are E8M0, for which older files have no type. */
static td_status describe_planes(td_layer *layer, td_dtype codes, unsigned per_element,
                                 const td_tensor *scales, td_error *err)
{
    const td_tensor *stored = layer->stored;
    td_weight *weight = &layer->weight;
    if (!stored->ndim)
        return td_refuse(err, "it has no axes");
    uint64_t columns = per_element * stored->shape[stored->ndim - 1];
    TD_TRY(td_layer_shape(layer, stored->ndim - 1u, columns, err));
    td_set_fields(weight, TD_PLANE_CODES, stored, codes == TD_F4 ? 4 : 8, 1);
    weight->layout.codes.dtype = codes;
    td_set_plane(weight, TD_PLANE_SCALES, td_layer_apply(layer, scales), 1, MX_GROUP);
    if (scales->dtype == TD_U8 || scales->dtype == TD_F8_E8M0)
        weight->layout.scales.dtype = TD_F8_E8M0;
    else
        TD_TRY(td_expect_float(scales, err));
    return TD_OK;
}

td_status td_describe_mxfp8(td_layer *layer, const td_tensor *scales, td_error *err)
{
    td_dtype codes = layer->stored->dtype;
    if (!td_is_fp8(codes))
        TD_TRY(td_expect(layer->stored, TD_F8_E4M3, 1, err));
    if (scales->dtype != TD_U8)
        TD_TRY(td_expect(scales, TD_F8_E8M0, 1, err));
    layer->weight.scheme = "mxfp8";
    return describe_planes(layer, codes, 1, scales, err);
}

/* DeepSeek's experts. weight_block_size is for its other layers, which are FP8. */
static td_status describe_fp4_expert(td_layer *layer, td_error *err)
{
    layer->weight.scheme = "mxfp4";
    return describe_planes(layer, TD_F4, layer->stored->dtype == TD_F4 ? 1 : 2, layer->clue, err);
}

td_status td_describe_bytes(td_layer *layer, td_dtype codes, const td_tensor *scales, td_error *err)
{
    td_weight *weight = &layer->weight;
    if (scales->dtype == TD_U8 && !setting_is(layer, "scale_fmt", "ue8m0"))
        return td_expect_float(scales, err);
    TD_TRY(describe_planes(layer, codes, 1, scales, err));
    weight->layout.scales.row_span = weight->layout.scales.column_span = TD_WHOLE;

    const json_t *block = json_object_get(layer->config->settings, "weight_block_size");
    if (td_method_is(layer, "compressed-tensors"))
        return TD_OK; /* the caller reads the spans from its config group */
    if (!td_quant_is_set(block) || (scales->ndim < 2 && td_tensor_elements(scales) == 1))
        return infer_spans(layer, err);

    json_int_t rows = json_integer_value(json_array_get(block, 0));
    json_int_t columns = json_integer_value(json_array_get(block, 1));
    if (json_array_size(block) != 2 || rows < 1 || columns < 1)
        return td_refuse(err, "weight_block_size is not two positive numbers");
    weight->layout.scales.row_span = td_min((uint64_t)rows, weight->layout.matrix_rows);
    weight->layout.scales.column_span = (uint64_t)columns;
    return TD_OK;
}

/* With MIXED_PRECISION, only ModelOpt's MXFP8 has FP8 codes and scales of one byte. */
static bool is_mxfp8(const td_layer *layer)
{
    if (td_method_is(layer, "mxfp8")) {
        const json_t *block = json_object_get(layer->config->settings, "weight_block_size");
        return !td_quant_is_set(block) ||
               (json_integer_value(json_array_get(block, 0)) == 1 &&
                json_integer_value(json_array_get(block, 1)) == MX_GROUP);
    }
    return td_method_is(layer, "modelopt") &&
           (layer->clue->dtype == TD_U8 || layer->clue->dtype == TD_F8_E8M0) &&
           setting_is(layer, "quant_algo", "*MXFP8 MIXED_PRECISION");
}

td_status td_describe_scaled(td_layer *layer, td_error *err)
{
    td_dtype codes = layer->stored->dtype;
    bool is_modelopt = td_method_is(layer, "modelopt");
    bool divides = setting_is(layer, "weight_scale_semantics", "inverse");
    if ((codes == TD_I8 || codes == TD_F4) && !divides && layer->config->has_fp4_experts &&
        td_method_is(layer, "fp8") && strstr(layer->stored->name, "experts"))
        return describe_fp4_expert(layer, err);
    if (is_mxfp8(layer))
        return td_describe_mxfp8(layer, layer->clue, err);
    if (codes != TD_I8 && !td_is_fp8(codes))
        return td_refuse(err, "it is %s with '%.200s', a layout that tensord does not know",
                         td_tensor_dtype_name(layer->stored), layer->clue->name);
    /* Other quantizers keep two 4-bit codes in an I8, or divide by the scale. */
    if (codes == TD_I8 && !is_modelopt)
        return td_refuse_method(layer, "compressed-tensors, modelopt, or fp8 with expert_dtype fp4",
                                err);
    bool is_plain_name = strcmp(layer->clue->name + layer->stem.length, "scale") == 0;
    if ((layer->config->method || is_plain_name) && !is_modelopt && !td_method_is(layer, "fp8") &&
        !td_method_is(layer, "fbgemm_fp8"))
        return td_refuse_method(layer, "fp8, fbgemm_fp8, compressed-tensors or modelopt", err);
    if (td_method_is(layer, "fbgemm_fp8") && layer->stored->ndim > 2)
        return td_refuse(err, "fbgemm_fp8 scales its stacked experts along differing axes");
    if (divides && !td_ends_with(layer->clue->name, "weight_scale_inv"))
        return td_refuse(err, "'%.200s' is no name of GPTQModel's inverse scales",
                         layer->clue->name);

    layer->weight.layout.scales_divide = divides;
    layer->weight.scheme = divides ? "fp8-inverse" : codes == TD_I8 ? "int8" : "fp8";
    return td_describe_bytes(layer, codes, layer->clue, err);
}

/* ---- MXFP4 and NVFP4: E2M1 codes, two to a byte, with a one-byte scale for each group ---- */

static td_status describe_fp4_planes(td_layer *layer, const td_tensor *scales, td_dtype scale_type,
                                     uint64_t group, td_error *err)
{
    td_weight *weight = &layer->weight;
    td_set_fields(weight, TD_PLANE_CODES, layer->stored, 4, 1);
    weight->layout.codes.dtype = TD_F4;
    td_set_plane(weight, TD_PLANE_SCALES, td_layer_apply(layer, scales), 1, group);
    weight->layout.scales.dtype = scale_type;
    return scales->dtype == TD_U8 ? TD_OK : td_expect(scales, scale_type, 1, err);
}

td_status td_describe_fp4(td_layer *layer, const td_tensor *scales, td_dtype scale_type,
                          uint64_t group, td_error *err)
{
    const td_tensor *stored = layer->stored;
    TD_TRY(td_expect(stored, TD_U8, 2, err));
    TD_TRY(td_layer_shape(layer, stored->ndim - 1u, 2 * stored->shape[stored->ndim - 1], err));
    return describe_fp4_planes(layer, scales, scale_type, group, err);
}

td_status td_describe_nvfp4(td_layer *layer, const char *global, td_last_step last_step,
                            td_error *err)
{
    const td_tensor *scales, *outer;
    TD_TRY(td_layer_require(&scales, layer, "weight_scale", err));
    TD_TRY(td_layer_require(&outer, layer, global, err));
    TD_TRY(td_expect_float(outer, err));
    layer->weight.scheme = "nvfp4";
    td_set_plane(&layer->weight, TD_PLANE_OUTER, outer, TD_WHOLE, TD_WHOLE);
    layer->weight.layout.last_step = last_step;
    return td_describe_fp4(layer, scales, TD_F8_E4M3, 16, err);
}

/* ComfyUI uses the same names and shapes, with the nibbles swapped and the scales tiled. */
td_status td_describe_modelopt_nvfp4(td_layer *layer, td_error *err)
{
    if (layer->config->comfy)
        return td_refuse(err, "the file is ComfyUI's, and its metadata does not list this layer");
    if (!td_method_is(layer, "modelopt"))
        return td_refuse_method(layer, "modelopt (ComfyUI's NVFP4 has the same names)", err);
    const char *algorithm = td_quant_text(layer->config->settings, "quant_algo", "");
    if (!td_ends_with(algorithm, "NVFP4") && strcmp(algorithm, "MIXED_PRECISION") != 0)
        return td_refuse(err, "its quant_algo '%.40s' is not NVFP4", algorithm);
    return td_describe_nvfp4(layer, "weight_scale_2", TD_LAST_MULTIPLY, err);
}

td_status td_describe_gpt_oss(td_layer *layer, td_error *err)
{
    const td_tensor *stored = layer->stored;
    if (layer->config->method && !td_method_is(layer, "mxfp4"))
        return td_refuse_method(layer, "mxfp4", err);
    TD_TRY(td_expect(stored, TD_U8, 2, err));
    if (stored->shape[stored->ndim - 1] != 16)
        return td_refuse(err, "its last axis is not the 16 bytes of an MXFP4 block");
    layer->weight.scheme = "mxfp4";
    TD_TRY(td_layer_shape(layer, stored->ndim - 2u, 32 * stored->shape[stored->ndim - 2], err));
    return describe_fp4_planes(layer, layer->clue, TD_F8_E8M0, 32, err);
}

/* ---- GGUF: a weight of any type, times one scale or one for each expert ---- */

td_status td_describe_gguf_scale(td_layer *layer, td_error *err)
{
    const td_tensor *stored = layer->stored, *scale = td_layer_apply(layer, layer->clue);
    const td_dtype_info *type = &td_dtypes[stored->dtype];
    uint64_t count = td_tensor_elements(scale);
    TD_TRY(td_expect_float(scale, err));
    if (!td_dtype_is_real(stored->dtype) || stored->ndim < 2)
        return td_refuse(err, "it has '%.200s', and is no matrix of floats or blocks", scale->name);
    if (count != 1 && (stored->ndim != 3 || scale->ndim != 1 || count != stored->shape[0]))
        return td_refuse(err, "'%.200s' is not one scale for the tensor or for each expert",
                         scale->name);
    layer->weight.scheme = "gguf-scale";
    layer->weight.has_own_values = true;
    layer->weight.layout.codes =
        (td_plane){.row_span = 1, .bits = 8 * type->block_bytes / type->block_elements};
    return td_layer_shape(layer, stored->ndim - 1u, stored->shape[stored->ndim - 1], err);
}
