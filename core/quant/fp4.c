/* MXFP4 and NVFP4: E2M1 codes, two to a byte, with a one-byte scale for each small group. */
#include "core/quant/layer.h"

static td_status describe_planes(td_layer *layer, const td_tensor *scales, td_dtype scale_type,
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
    return describe_planes(layer, scales, scale_type, group, err);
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
    return describe_planes(layer, layer->clue, TD_F8_E8M0, 32, err);
}
