/* MLX. Shapes give only the product of bits and group size, so the configuration must be there. */
#include "core/base/util.h"
#include "core/quant/layer.h"

static const struct {
    const char *mode, *scheme;
    td_dtype codes, scales;
    int64_t bits, group;
} float_modes[] = {
    {"mxfp4", "mlx-mxfp4", TD_F4, TD_F8_E8M0, 4, 32},
    {"mxfp8", "mlx-mxfp8", TD_F8_E4M3, TD_F8_E8M0, 8, 32},
    {"nvfp4", "mlx-nvfp4", TD_F4, TD_F8_E4M3, 4, 16},
};

/* Mixed recipes leave a layer's group_size null, which means its mode's default. */
static int64_t group_of(const json_t *settings)
{
    enum { AFFINE_GROUP = 64 };
    if (!json_is_null(json_object_get(settings, "group_size")))
        return td_quant_number(settings, "group_size");
    for (size_t i = 0; i < TD_COUNT(float_modes); i++)
        if (strcmp(td_quant_text(settings, "mode", ""), float_modes[i].mode) == 0)
            return float_modes[i].group;
    return AFFINE_GROUP;
}

/* Per-layer settings may be keyed by a name that the layer had before it was converted, and so
 * match no layer. If such settings would fit this layer's shapes too, they may be meant for it, and
 * it is refused. */
static td_status check_stray_settings(const td_layer *layer, int64_t bits, int64_t group,
                                      td_error *err)
{
    const char *name;
    json_t *own;
    json_object_foreach(layer->config->settings, name, own)
    {
        int64_t own_bits = td_quant_number(own, "bits");
        if (own_bits > 0 && own_bits != bits && bits * group % own_bits == 0 &&
            bits * group / own_bits == group_of(own) &&
            !td_tensor_named(layer->model, td_text_of(name), ".scales"))
            return td_refuse(err,
                             "the settings for '%.200s', which is no layer of this model, would "
                             "fit it as well as the common ones",
                             name);
    }
    return TD_OK;
}

static td_status describe_affine(td_layer *layer, td_error *err)
{
    td_weight *weight = &layer->weight;
    const td_tensor *biases;
    TD_TRY(td_layer_require(&biases, layer, "biases", err));
    TD_TRY(td_expect_float(layer->clue, err));
    weight->scheme = "mlx";
    td_set_plane(weight, TD_PLANE_BIASES, biases, 1, weight->layout.scales.column_span);
    return td_expect_float(biases, err);
}

td_status td_describe_mlx(td_layer *layer, td_error *err)
{
    if (!td_method_is(layer, "mlx"))
        return td_refuse_method(layer, "mlx, with its bits and group_size", err);
    const td_tensor *stored = layer->stored;
    const json_t *common = layer->config->settings, *own = td_layer_entry(common, layer->stem);
    const json_t *settings = json_is_object(own) ? own : common;
    int64_t bits = td_quant_number(settings, "bits");
    int64_t group = group_of(settings);
    if (json_is_false(own))
        return td_refuse(err, "the configuration says that this layer is not quantized");
    if (bits < 2 || bits > 8 || bits == 7 || group < 1 || group > INT32_MAX)
        return td_refuse(err, "the configuration has no usable bits and group_size for it");
    if (settings == common)
        TD_TRY(check_stray_settings(layer, bits, group, err));

    TD_TRY(td_expect(stored, TD_U32, 2, err));
    uint64_t row_bits = 32 * stored->shape[stored->ndim - 1];
    if (row_bits % (uint64_t)(bits * group))
        return td_refuse(err, "its rows are not whole groups of %d %d-bit codes", (int)group,
                         (int)bits);
    TD_TRY(td_layer_shape(layer, stored->ndim - 1u, row_bits / (uint64_t)bits, err));
    td_weight *weight = &layer->weight;
    td_set_fields(weight, TD_PLANE_CODES, stored, (unsigned)bits, 1);
    td_set_plane(weight, TD_PLANE_SCALES, td_layer_apply(layer, layer->clue), 1, (uint64_t)group);

    /* A layer's own settings are affine unless they say otherwise; its scales' type shows which. */
    const char *implied =
        layer->clue->dtype == TD_U8 ? td_quant_text(common, "mode", "") : "affine";
    const char *mode = td_quant_text(settings, "mode", implied);
    if (strcmp(mode, "affine") == 0)
        return describe_affine(layer, err);
    for (size_t i = 0; i < TD_COUNT(float_modes); i++) {
        if (strcmp(mode, float_modes[i].mode) != 0 || bits != float_modes[i].bits ||
            group != float_modes[i].group)
            continue;
        weight->scheme = float_modes[i].scheme;
        weight->layout.codes.dtype = float_modes[i].codes;
        weight->layout.scales.dtype = float_modes[i].scales;
        return td_expect(layer->clue, TD_U8, 2, err);
    }
    return td_refuse(err, "tensord does not know MLX's mode '%.40s' with %d bits in groups of %d",
                     mode, (int)bits, (int)group);
}
