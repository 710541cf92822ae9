/* The table of schemes. Only its name and its neighbours show that a tensor is quantized. One that
 * looks quantized and fits no scheme is refused, because a plain cast would give wrong numbers that
 * look right. */
#include "core/quant/schemes.h"

#include <stdio.h>

#include "core/base/util.h"
#include "core/quant/neighbours.h"
#include "kernels/plain.h"

/* A row matches the tensor STEM + ending if the model also has a tensor STEM + clue. The first
 * match wins. Where ending and clue are the same, the tensor is a packed weight such as X.qweight,
 * which is served as X.weight. */
typedef struct scheme {
    const char *ending, *clue;
    td_scheme_fn *describe; /* NULL: a layout that is not decoded */
    bool any_dtype;         /* else only types too narrow to hold the real values */
} scheme;

/* compressed-tensors names its FP8 and INT8 tensors as the other quantizers do. */
static td_status describe_by_method(td_layer *layer, td_error *err)
{
    return td_method_is(layer, "compressed-tensors") ? td_describe_compressed(layer, err)
                                                     : td_describe_scaled(layer, err);
}

static const scheme schemes[] = {
    /* bitsandbytes may label its bytes as floats */
    {"", ".quant_state.bitsandbytes__nf4", td_describe_bitsandbytes_4bit, true},
    {"", ".quant_state.bitsandbytes__fp4", td_describe_bitsandbytes_4bit, true},
    {"", ".absmax", NULL, true},
    {"", ".quant_map", NULL, true},
    {"weight", "comfy_quant", td_describe_comfy, false},
    {"weight", "SCB", td_describe_bitsandbytes_8bit, false},
    {"weight", "weight_scale_2", td_describe_modelopt_nvfp4, false},
    {"weight", "weight_scale_inv", describe_by_method, false},
    {"weight", "weight_scale", describe_by_method, false},
    {"weight", "scale_weight", td_describe_old_comfy, false},
    {"weight", "qscale_weight", describe_by_method, false}, /* Mistral's own files */
    {"weight", "scales", td_describe_mlx, false},
    {"wq", "scales", td_describe_mlx, false},
    {"qweight", "qweight", td_describe_gptq_or_awq, false},
    {"weight_packed", "weight_packed", td_describe_compressed, false},
    {"blocks", "scales", td_describe_gpt_oss, false},
    {"", "_scale_inv", describe_by_method, false}, /* experts, stacked in one tensor */
    {"", "_scale", describe_by_method, false},
    {"", "_scale_2", NULL, false},
    {"", "_scales", NULL, false},
    {"", "_weight_scale", NULL, false},
    {"", ".scale", NULL, false}, /* Ollama */
    {"", ".scales", NULL, false},
    {"weight", "scale", describe_by_method, false}, /* DeepSeek's own files */
    {"weight", "weight_scaler", NULL, false},
    {"weight", "biases", NULL, false},
    {"W_q", "scale", NULL, true},   /* HQQ */
    {"data", "scale", NULL, false}, /* quanto */
    {"float8_data", "scale", NULL, false},
    {"qdata", "scale", NULL, false},     /* torchao */
    {"quantized", "scale", NULL, false}, /* ONNX Runtime */
    {"Q4", "scales", NULL, false},
};

static bool is_narrow(const td_tensor *tensor)
{
    const td_dtype_info *type = &td_dtypes[tensor->dtype];
    if (type->type_class == TD_CLASS_BLOCK) /* it may have a second scale in another tensor */
        return true;
    if (type->type_class == TD_CLASS_FLOAT)
        return type->block_bytes <= type->block_elements;
    return (type->type_class == TD_CLASS_SIGNED || type->type_class == TD_CLASS_UNSIGNED) &&
           type->block_bytes <= 4;
}

static bool ends_in_word(td_text name, const char *word)
{
    size_t length = strlen(word);
    if (length > name.length)
        return false;
    const char *start = name.data + name.length - length;
    return memcmp(start, word, length) == 0 &&
           (!length || start == name.data || start[-1] == '.' || start[-1] == '_');
}

static td_text stem_of(const td_tensor *tensor, const char *ending)
{
    return (td_text){tensor->name, tensor->name_length - strlen(ending)};
}

static const scheme *find_scheme(const td_model *model, const td_tensor *tensor)
{
    bool narrow = is_narrow(tensor);
    for (const scheme *s = schemes; s < schemes + TD_COUNT(schemes); s++)
        if ((narrow || s->any_dtype) && ends_in_word(td_tensor_name(tensor), s->ending) &&
            td_tensor_named(model, stem_of(tensor, s->ending), s->clue))
            return s;
    return NULL;
}

bool td_has_schemes(const td_model *model)
{
    return strcmp(model->format, "safetensors") == 0 || strcmp(model->format, "pytorch") == 0;
}

/* Even a quantized model has integer tensors that are not codes, such as masks and index tables. */
static bool could_be_codes(const td_model *model, const td_tensor *tensor)
{
    td_text name = td_tensor_name(tensor);
    return is_narrow(tensor) && tensor->ndim >= 2 && td_has_schemes(model) &&
           !ends_in_word(name, "bias") && !ends_in_word(name, "mask") &&
           !ends_in_word(name, "ids") && !ends_in_word(name, "index");
}

/* The scale that lies beside an F16, BF16 or wider weight, or NULL. Such a weight is ambiguous: it
 * may be FP8 codes that were cast without the scale, or real values whose scale was left behind.
 *
 * In a GGUF, llama.cpp applies X.scale to a weight of any type. But some architectures have a
 * vector of that name for the layer's input, which does not count. */
static const td_tensor *scale_of_wide(const td_model *model, const td_tensor *tensor)
{
    if (td_dtypes[tensor->dtype].type_class != TD_CLASS_FLOAT || is_narrow(tensor) ||
        !ends_in_word(td_tensor_name(tensor), "weight"))
        return NULL;
    td_text stem = stem_of(tensor, "weight");
    if (strcmp(model->format, "gguf") == 0 && tensor->ndim >= 2) {
        const td_tensor *scale = td_tensor_named(model, stem, "scale");
        if (scale && (tensor->ndim > 2 || td_tensor_elements(scale) != tensor->shape[1]))
            return scale;
    }
    const td_tensor *scale = td_tensor_named(model, stem, "scale_weight");
    return scale ? scale : td_tensor_named(model, stem, "weight_scale_inv");
}

static bool is_gguf_scale(const td_layer *layer, const td_tensor *scale)
{
    return strcmp(layer->model->format, "gguf") == 0 &&
           td_ends_with(layer->stored->name, ".weight") &&
           scale == td_tensor_named(layer->model, stem_of(layer->stored, "weight"), "scale");
}

static td_status check_scale_is_one(td_layer *layer, const td_tensor *scale, td_error *err)
{
    uint8_t value[sizeof(float)] = {0};
    if (td_tensor_elements(scale) == 1 && scale->bytes <= sizeof value)
        TD_TRY(td_layer_read(value, sizeof value, layer, scale, err));
    if ((scale->dtype == TD_F32 && td_read_f32(value) == 1) ||
        (scale->dtype == TD_F16 && td_read_f16(value) == 1) ||
        (scale->dtype == TD_BF16 && td_read_bf16(value) == 1))
        return TD_OK;
    return td_refuse(err, "it is %s, and nothing says whether '%.200s' has been applied to it",
                     td_tensor_dtype_name(layer->stored), scale->name);
}

bool td_may_be_quantized(const td_model *model, const td_tensor *tensor)
{
    return tensor->flags & TD_TENSOR_NEEDS_SCALES || could_be_codes(model, tensor) ||
           find_scheme(model, tensor) || scale_of_wide(model, tensor);
}

static bool is_packed_by(const scheme *s, const td_model *model, const td_tensor *tensor)
{
    return strcmp(s->ending, s->clue) == 0 && ends_in_word(td_tensor_name(tensor), s->ending) &&
           td_may_be_quantized(model, tensor);
}

const td_tensor *td_packed_as(const td_model *model, td_text name)
{
    if (!ends_in_word(name, "weight"))
        return NULL;
    td_text stem = {name.data, name.length - strlen("weight")};
    for (const scheme *s = schemes; s < schemes + TD_COUNT(schemes); s++) {
        const td_tensor *packed = td_tensor_named(model, stem, s->ending);
        if (packed && is_packed_by(s, model, packed))
            return packed;
    }
    return NULL;
}

bool td_logical_name(char name[TD_MAX_NAME_BYTES], const td_model *model, const td_tensor *tensor)
{
    for (const scheme *s = schemes; s < schemes + TD_COUNT(schemes); s++)
        if (is_packed_by(s, model, tensor)) {
            snprintf(name, TD_MAX_NAME_BYTES, "%.*sweight", (int)stem_of(tensor, s->ending).length,
                     tensor->name);
            return true;
        }
    return false;
}

static td_status describe_and_check(td_layer *layer, td_scheme_fn *describe, td_error *err)
{
    td_status status = describe(layer, err);
    if (status == TD_OK)
        status = td_layer_fit(layer, err);
    if (status == TD_OK)
        status = td_check_neighbours(layer, err);
    const td_error *setting = &layer->config->not_understood;
    if (setting->code == TD_OK || (status != TD_OK && status != TD_NEEDS_SCALES))
        return status;
    if (status == TD_OK)
        return (*err = *setting).code;
    td_error reason = *err;
    return td_refuse(err, "%.400s, and %.400s", setting->message, reason.message);
}

td_status td_recognise(td_layer *layer, td_error *err)
{
    const td_quant_config *config = layer->config;
    const td_tensor *stored = layer->stored;
    const scheme *found = find_scheme(layer->model, stored);
    td_scheme_fn *describe = found && td_has_schemes(layer->model) ? found->describe : NULL;
    if (found) {
        layer->stem = stem_of(stored, found->ending);
        layer->clue = td_tensor_named(layer->model, layer->stem, found->clue);
    }
    if (stored->flags & TD_TENSOR_NEEDS_SCALES && !found)
        return td_refuse(err, "tensord does not apply the scales that the model pairs it with");
    const td_tensor *doubtful = found ? NULL : scale_of_wide(layer->model, stored);
    if (doubtful) {
        td_status status = check_scale_is_one(layer, doubtful, err);
        if (status != TD_NEEDS_SCALES || !is_gguf_scale(layer, doubtful))
            return status;
        layer->stem = stem_of(stored, "weight");
        layer->clue = doubtful;
    }
    if (layer->clue && is_gguf_scale(layer, layer->clue))
        describe = td_describe_gguf_scale;
    if (config->unreadable.code != TD_OK)
        return (*err = config->unreadable).code;
    if (config->comfy && ends_in_word(td_tensor_name(stored), "weight") && is_narrow(stored)) {
        layer->stem = found ? layer->stem : stem_of(stored, "weight");
        describe = td_comfy_entry(layer) ? td_describe_comfy : describe;
    }

    if (describe)
        return describe_and_check(layer, describe, err);
    if (found && layer->clue == stored)
        return td_refuse(err, "it holds packed integers, which %s files do not explain",
                         layer->model->format);
    if (found)
        return td_refuse(err, "its values need '%.200s', in a layout that tensord does not know",
                         layer->clue->name);
    if (config->method)
        return td_refuse(err,
                         "the model is quantized (%.60s), and no scales that tensord knows lie "
                         "beside this tensor",
                         config->method);
    const char *map = td_find_scale_map(layer->model);
    if (map)
        return td_refuse(err, "its scales may lie in '%.200s', which tensord does not apply", map);
    if (!ends_in_word(td_tensor_name(stored), "weight"))
        return TD_OK;
    layer->stem = stem_of(stored, "weight");
    return td_check_neighbours(layer, err);
}
