#include "core/quant/neighbours.h"

#include "core/base/util.h"

static const char activation_scales[] =
    "input_scale input_scale_ub input_global_scale input_zero_point input_amax scale_input "
    "output_scale output_zero_point activation_scale qscale_act scaled_fp8 [qkv]_scale kv_scale "
    "prob_scale [qkv]_zero_point [kv]_bias";
static const char activation_quantizers[] =
    "*input_quantizer._amax *output_quantizer._amax *_bmm_quantizer._amax *_quantizer.qscale_act";

/* A router has the second and third. */
static const char own_parameters[] = "bias e_score_correction_bias expert_bias";

static bool starts_with(const td_tensor *tensor, td_text prefix)
{
    return tensor->name_length >= prefix.length &&
           memcmp(tensor->name, prefix.data, prefix.length) == 0;
}

bool td_is_activation_scale(const td_tensor *tensor)
{
    const char *dot = strrchr(tensor->name, '.');
    return td_matches_any(dot ? dot + 1 : tensor->name, activation_scales) ||
           td_matches_any(tensor->name, activation_quantizers) ||
           td_matches_any(tensor->name, "*_input_scale *_activation_scale"); /* stacked experts' */
}

/* ---- In the weight's own module ---- */

static bool may_bear_on(const td_layer *layer, const td_tensor *other)
{
    const char *rest = other->name + layer->stem.length;
    bool ends_word = !layer->stem.length || strchr("._", rest[-1]);
    if (!ends_word && *rest != '.' && *rest != '_')
        return false; /* "w10" beside "w1" */
    rest += !ends_word;
    if (td_matches_any(rest, own_parameters) || td_is_activation_scale(other))
        return false;
    /* Anything may lie beside a plain cast, or beside a bare result of MLX's quantize(). */
    bool is_other_module = strchr(rest, '.') && !td_matches_any(rest, "weight* *_quantizer.*");
    if (!layer->weight.scheme || !layer->stem.length || td_ends_with(layer->stored->name, ".wq"))
        return !is_other_module && td_matches_any(rest, "*scale* *zero* *amax* weight[._]*");
    return true;
}

static td_status check_own_module(const td_layer *layer, td_error *err)
{
    const td_model *model = layer->model;
    const td_tensor *end = model->tensors + model->tensor_count;
    for (const td_tensor *other = model->tensors + td_model_seek(model, layer->stem);
         other < end && starts_with(other, layer->stem); other++) {
        bool is_applied = other == layer->stored;
        for (size_t c = 0; c < layer->weight.companion_count; c++)
            is_applied |= other == layer->weight.companions[c];
        if (!is_applied && may_bear_on(layer, other))
            return td_refuse(
                err, "'%.200s' lies beside it, and is no part of %s as tensord knows it",
                other->name, layer->weight.scheme ? layer->weight.scheme : "any scheme");
    }
    return TD_OK;
}

/* ---- In a module beside it ---- */

void td_find_loose_scales(td_buffer *found, const td_model *model)
{
    for (const td_tensor *t = model->tensors; t < model->tensors + model->tensor_count; t++) {
        if (!td_ends_with(t->name, ".scales"))
            continue;
        td_text stem = {t->name, t->name_length - strlen("scales")};
        if (!td_tensor_named(model, stem, "weight") && !td_tensor_named(model, stem, "qweight") &&
            !td_tensor_named(model, stem, "wq") && !td_tensor_named(model, stem, "blocks"))
            td_buffer_append(found, t, sizeof *t);
    }
}

/* AWQ divides an activation's output by such scales, and multiplies the next weight by them. */
static td_status check_loose_scales(const td_layer *layer, td_error *err)
{
    const char *dot =
        layer->stem.length ? memrchr(layer->stem.data, '.', layer->stem.length - 1) : NULL;
    td_text parent = {layer->stem.data, dot ? (size_t)(dot + 1 - layer->stem.data) : 0};
    const td_tensor *loose = TD_ITEMS(layer->loose_scales, td_tensor);
    size_t count = TD_ITEM_COUNT(layer->loose_scales, td_tensor);
    for (size_t i = td_tensors_seek(loose, count, parent);
         i < count && starts_with(&loose[i], parent); i++)
        if (td_tensor_elements(&loose[i]) == layer->shape[layer->rank - 1])
            return td_refuse(err, "its input is scaled by '%.200s', which tensord does not apply",
                             loose[i].name);
    return TD_OK;
}

td_status td_check_neighbours(const td_layer *layer, td_error *err)
{
    TD_TRY(check_own_module(layer, err));
    return layer->weight.scheme ? check_loose_scales(layer, err) : TD_OK;
}
