/* ComfyUI: scaled FP8 in its old spelling, and the layers that it describes in JSON. */
#include "core/quant/keys.h"
#include "core/quant/layer.h"

/* The metadata may name a layer without the prefix that a checkpoint adds. */
json_t *td_comfy_entry(const td_layer *layer)
{
    json_t *entry = NULL;
    td_text rest = layer->stem, skipped;
    while (rest.data && !(entry = td_layer_entry(layer->config->comfy, rest)))
        td_text_next(&skipped, &rest, '.');
    return entry;
}

static const char comfy_keys[] =
    "format orig_shape full_precision_matrix_mult orig_dtype group_size";

static td_status describe_format(td_layer *layer, json_t *settings, td_error *err)
{
    td_weight *weight = &layer->weight;
    const char *format = json_is_string(settings) ? json_string_value(settings)
                                                  : td_quant_text(settings, "format", "");
    TD_TRY(td_check_keys(settings, comfy_keys, "ComfyUI", err));
    if (strcmp(format, "nvfp4") == 0) {
        TD_TRY(td_describe_nvfp4(layer, "weight_scale_2", TD_LAST_MULTIPLY, err));
        weight->scheme = "comfyui-nvfp4";
        weight->layout.codes.packing = TD_PACK_HIGH_FIRST;
        weight->layout.scales.packing = TD_PACK_TILES;
        return layer->ndim == 2 ? TD_OK : td_refuse(err, "it has more than two axes");
    }

    const td_tensor *scales;
    if (strcmp(format, "mxfp8") == 0) {
        TD_TRY(td_layer_require(&scales, layer, "weight_scale", err));
        TD_TRY(td_describe_mxfp8(layer, scales, err));
        weight->scheme = "comfyui-mxfp8";
        weight->layout.scales.packing = TD_PACK_TILES;
        return layer->ndim == 2 ? TD_OK : td_refuse(err, "it does not have two axes");
    }

    td_dtype codes = strcmp(format, "float8_e4m3fn") == 0 ? TD_F8_E4M3
                     : strcmp(format, "float8_e5m2") == 0 ? TD_F8_E5M2
                                                          : TD_DTYPE_UNKNOWN;
    if (codes == TD_DTYPE_UNKNOWN)
        return td_refuse(err, "tensord does not know ComfyUI's format '%.40s'", format);
    if (layer->stored->dtype != TD_U8)
        TD_TRY(td_expect(layer->stored, codes, 1, err));
    TD_TRY(td_layer_require(&scales, layer, "weight_scale", err));
    weight->scheme = "fp8";
    return td_describe_bytes(layer, codes, scales, err);
}

static td_status describe_by_settings(td_layer *layer, json_t *settings, td_error *err)
{
    TD_TRY(describe_format(layer, settings, err));
    const json_t *shape = json_object_get(settings, "orig_shape");
    bool equal = json_array_size(shape) == layer->ndim;
    for (size_t axis = 0; equal && axis < layer->ndim; axis++)
        equal = json_integer_value(json_array_get(shape, axis)) == (json_int_t)layer->shape[axis];
    if (td_quant_is_set(shape) && !equal)
        return td_refuse(err, "its orig_shape is not the shape of its codes, which are padded");
    return TD_OK;
}

td_status td_describe_comfy(td_layer *layer, td_error *err)
{
    const td_tensor *marker = td_layer_optional(layer, "comfy_quant");
    if (!marker)
        return describe_by_settings(layer, td_comfy_entry(layer), err);
    json_t *settings;
    TD_TRY(td_layer_read_json(&settings, layer, marker, err));
    td_status status = describe_by_settings(layer, settings, err);
    json_decref(settings);
    return status;
}

td_status td_describe_old_comfy(td_layer *layer, td_error *err)
{
    if (!td_is_fp8(layer->stored->dtype))
        return td_refuse(err, "'%.200s' belongs with an FP8 weight", layer->clue->name);
    /* One marker, at the model's prefix, says that its weights are scaled. */
    const td_tensor *marker = NULL;
    for (td_text prefix = {layer->stem.data, 0}; !marker && prefix.length <= layer->stem.length;
         prefix.length++)
        if (!prefix.length || prefix.data[prefix.length - 1] == '.')
            marker = td_tensor_named(layer->model, prefix, "scaled_fp8");
    td_layer_apply(layer, marker);
    layer->weight.scheme = "fp8";
    return td_describe_bytes(layer, layer->stored->dtype, layer->clue, err);
}
