#include "core/quant/neighbours.h"

#include <stdio.h>

#include "core/base/util.h"

/* What quantizers add to a layer for its inputs and outputs, and to attention for its cache. */
static const char of_a_layer[] =
    "input_scale input_scale_ub input_global_scale input_zero_point input_amax scale_input "
    "output_scale output_zero_point activation_scale qscale_act";
static const char of_the_cache[] = "[qkv]_scale kv_scale prob_scale [qkv]_zero_point";
static const char by_whole_name[] =
    "*input_quantizer._amax *output_quantizer._amax *_bmm_quantizer._amax *_quantizer.qscale_act "
    "*k_proj.k_bias *v_proj.v_bias *_proj_input_scale *_proj_activation_scale *scaled_fp8";

/* The second and third belong to the router of a mixture of experts. */
static const char own_parameters[] = "bias e_score_correction_bias expert_bias";

static bool has_weight(const td_model *model, td_text stem)
{
    static const char *const endings[] = {"weight", "qweight", "weight_packed", "wq", "blocks"};
    for (size_t i = 0; i < TD_COUNT(endings); i++)
        if (td_tensor_named(model, stem, endings[i]))
            return true;
    return false;
}

bool td_is_activation_scale(const td_model *model, const td_tensor *tensor)
{
    const char *dot = strrchr(tensor->name, '.'), *last = dot ? dot + 1 : tensor->name;
    if (td_matches_any(last, of_the_cache)) /* one number, or [heads, 1, 1] */
        return td_tensor_elements(tensor) <= 1 || tensor->shape[tensor->ndim - 1] == 1;
    if (td_matches_any(last, of_a_layer))
        return has_weight(model, (td_text){tensor->name, (size_t)(last - tensor->name)});
    return td_matches_any(tensor->name, by_whole_name);
}

/* ---- In the weight's own module ---- */

/* By name, since `other` may be a copy. */
static bool is_applied(const td_layer *layer, const td_tensor *other)
{
    bool found = other->name == layer->stored->name;
    for (size_t c = 0; c < layer->weight.companion_count; c++)
        found |= other->name == layer->weight.companions[c]->name;
    return found;
}

static bool may_affect(const td_layer *layer, const td_tensor *other)
{
    const char *rest = other->name + layer->stem.length;
    bool ends_word = !layer->stem.length || strchr("._", rest[-1]);
    if (!ends_word && *rest != '.' && *rest != '_')
        return false; /* "w10" beside "w1" */
    rest += !ends_word;
    if (td_matches_any(rest, own_parameters) || td_is_activation_scale(layer->model, other))
        return false;
    bool is_other_module = strchr(rest, '.') && !td_matches_any(rest, "weight* *_quantizer.*");
    /* In three cases unrelated neighbours are normal, and only names like a scale's count: plain
     * integers, a weight outside any module, and the output of MLX's quantize(). */
    bool is_quantized = layer->weight.scheme || td_is_fp8(layer->stored->dtype);
    if (!is_quantized || !layer->stem.length || td_ends_with(layer->stored->name, ".wq"))
        return !is_other_module && td_matches_any(rest, "*scale* *zero* *max* weight[._]*");
    return layer->weight.scheme || !is_other_module;
}

static td_status check_own_module(const td_layer *layer, td_error *err)
{
    const td_model *model = layer->model;
    const td_tensor *end = model->tensors + model->tensor_count;
    for (const td_tensor *other = model->tensors + td_model_seek(model, layer->stem);
         other < end && td_text_starts_with(td_tensor_name(other), layer->stem); other++) {
        if (!is_applied(layer, other) && may_affect(layer, other))
            return td_refuse(
                err, "'%.200s' lies beside it, and is no part of %s as tensord knows it",
                other->name, layer->weight.scheme ? layer->weight.scheme : "any scheme");
    }
    return TD_OK;
}

/* ---- In a module beside it ---- */

enum { MAX_LOOSE_SCALES = 64 }; /* in one module */

static const char loose_names[] =
    "*scales *.act*scale *.act*shift *.gelu*scale *smooth* *rotation* *hadamard*";

void td_find_loose_scales(td_buffer *found, const td_model *model)
{
    for (const td_tensor *t = model->tensors; t < model->tensors + model->tensor_count; t++) {
        const char *dot = strrchr(t->name, '.');
        if (!dot || !td_matches_any(t->name, loose_names))
            continue;
        bool is_companion = td_ends_with(t->name, ".scales") || td_ends_with(t->name, "_scale")
                                ? has_weight(model, (td_text){t->name, (size_t)(dot + 1 - t->name)})
                                : t->ndim > 2;
        if (!is_companion)
            td_buffer_append(found, t, sizeof *t);
    }
}

/* AWQ divides an activation's output by scales, and multiplies the next weight by them. These are
 * the names of an MLP's layers before and after the activation. */
static const char before_activation[] = "c_fc. dense_h_to_4h. up_proj. gate_proj. fc_in. fc1.";
static const char after_activation[] = "c_proj. dense_4h_to_h. down_proj. fc_out. fc2.";

/* The scales of the activation beside the layer, if that has one of these names; or NULL. */
static const td_tensor *find_divisors(const td_layer *layer, const char *names)
{
    static const char *const endings[] = {"act.scales", "gelu_impl.scales", "act_fn.scales",
                                          "activation_fn.scales"};
    td_text parent = td_parent_module(layer->stem);
    char own[32];
    snprintf(own, sizeof own, "%.*s", (int)(layer->stem.length - parent.length),
             layer->stem.data + parent.length);
    const td_tensor *found = NULL;
    for (size_t i = 0; i < TD_COUNT(endings) && !found; i++)
        found = td_tensor_named(layer->model, parent, endings[i]);
    return found && td_method_is(layer, "awq") && td_matches_any(own, names) ? found : NULL;
}

const td_tensor *td_input_divisors(const td_layer *layer)
{
    return find_divisors(layer, after_activation);
}

static td_status check_loose_scales(const td_layer *layer, td_error *err)
{
    td_text parent = td_parent_module(layer->stem);
    const td_tensor *loose = TD_ITEMS(layer->loose_scales, td_tensor);
    size_t count = TD_ITEM_COUNT(layer->loose_scales, td_tensor);
    size_t first = td_tensors_seek(loose, count, parent);
    const td_tensor *later = first < count ? find_divisors(layer, before_activation) : NULL;
    for (size_t i = first; i < count && td_text_starts_with(td_tensor_name(&loose[i]), parent); i++)
        if (i - first == MAX_LOOSE_SCALES ||
            (loose[i].ndim && loose[i].shape[loose[i].ndim - 1] == layer->shape[layer->ndim - 1] &&
             !is_applied(layer, &loose[i]) && (!later || later->name != loose[i].name)))
            return td_refuse(err, "'%.200s' may act on its input, and tensord does not apply that",
                             loose[i].name);
    return TD_OK;
}

td_status td_check_neighbours(const td_layer *layer, td_error *err)
{
    TD_TRY(check_own_module(layer, err));
    return layer->weight.scheme ? check_loose_scales(layer, err) : TD_OK;
}

const char *td_find_scale_map(const td_model *model)
{
    static const char *const maps[] = {"scales.", "fp8_map.", "fp8_scales.", "weight_scales."};
    for (size_t i = 0; i < TD_COUNT(maps); i++) {
        size_t at = td_model_seek(model, td_text_of(maps[i]));
        if (at < model->tensor_count && td_starts_with(model->tensors[at].name, maps[i]))
            return model->tensors[at].name;
    }
    return model->scale_file;
}
