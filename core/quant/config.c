#include "core/quant/config.h"

#include <strings.h>

#include "core/base/util.h"
#include "core/formats/meta.h"
#include "core/model/side_json.h"

static const char comfy_key[] = "_quantization_metadata";

/* Where settings may be, best first. A NULL key means the whole file. In config.json, they may also
 * lie in the config of a part, such as text_config. */
static const struct {
    const char *file, *key, *implied_method;
} places[] = {
    {"config.json", "quantization", "mlx"},
    {"config.json", "quantization_config", NULL},
    {"config.json", "compression_config", "compressed-tensors"},
    {"quantize_config.json", NULL, "gptq"},
    {"quant_config.json", NULL, "awq"},
    {"quantization_config.json", NULL, NULL},
    {"hf_quant_config.json", "quantization", "modelopt"},
};

/* Two places that differ in one of these leave no way to know which is right. */
static const char *const decisive_keys[] = {
    "bits",         "group_size",        "checkpoint_format",
    "format",       "weight_block_size", "weight_scale_semantics",
    "config_groups"};

const char *td_quant_text(const json_t *object, const char *key, const char *otherwise)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : otherwise;
}

int64_t td_quant_number(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

bool td_quant_is_set(const json_t *value)
{
    return json_is_true(value) || json_number_value(value) != 0 || json_string_length(value) ||
           json_array_size(value) || json_object_size(value);
}

const char *td_config_type(const json_t *config)
{
    return td_quant_text(config, "model_type", td_quant_text(config, "_class_name", NULL));
}

bool td_config_has_type(const json_t *config, const char *types)
{
    if (td_config_type(config) && td_matches_any(td_config_type(config), types))
        return true;
    for (void *at = json_object_iter((json_t *)config); at;
         at = json_object_iter_next((json_t *)config, at))
        if (td_config_has_type(json_object_iter_value(at), types))
            return true;
    return false;
}

bool td_is_quant_config_file(const char *name)
{
    for (size_t i = 0; i < TD_COUNT(places); i++)
        if (strcmp(name, places[i].file) == 0)
            return true;
    return false;
}

static const char *method_of(const json_t *settings, const char *implied)
{
    if (!implied && json_object_get(settings, "quant_algo"))
        implied = "modelopt";
    if (!implied && json_object_get(settings, "load_in_8bit"))
        implied = "bitsandbytes";
    if (json_object_get(settings, "weight_scale_semantics")) /* GPTQModel's FP8 */
        implied = td_quant_text(settings, "method", implied);
    const char *method = td_quant_text(settings, "quant_method", implied ? implied : "unnamed");
    if (strcmp(method, "gptqmodel_fp8") == 0)
        return "fp8";
    return td_starts_with(method, "modelopt") ? "modelopt" : method; /* as in modelopt_fp4 */
}

static bool is_in_config(size_t place)
{
    return strcmp(places[place].file, "config.json") == 0;
}

void td_quant_config_remove(json_t *root, bool are_applied)
{
    for (size_t i = 0; is_in_config(i); i++) {
        const json_t *settings = json_object_get(root, places[i].key);
        if (json_is_object(settings) &&
            (are_applied || strcmp(method_of(settings, places[i].implied_method), "unnamed") == 0))
            json_object_del(root, places[i].key);
    }
    for (void *at = json_object_iter(root); at; at = json_object_iter_next(root, at))
        td_quant_config_remove(json_object_iter_value(at), are_applied);
}

/* *root stays NULL if the file is not there, or is text that says nothing of quantization. */
static td_status read_json(json_t **root, const td_model *model, const char *name, td_error *err)
{
    td_buffer text = {0};
    td_status status = td_side_text_read(&text, model, name, err);
    if (status == TD_OK && text.length &&
        (strstr(name, "quant") || strstr(text.data, "quant") || strlen(text.data) < text.length))
        status = td_side_json_parse(root, td_text_in(&text), name, err);
    td_buffer_free(&text);
    return status;
}

static td_status adopt(td_quant_config *config, json_t *settings, size_t place, td_error *err)
{
    const char *method = method_of(settings, places[place].implied_method);
    if (!config->settings) {
        config->settings = json_incref(settings);
        config->method = method;
        return TD_OK;
    }
    /* MLX keeps the settings of the model that it converted, and old files are left lying. */
    if (strcasecmp(method, config->method) != 0)
        return is_in_config(place) && strcmp(config->method, "mlx") != 0
                   ? td_fail(err, TD_NEEDS_SCALES, "config.json has settings for %.60s and %.60s",
                             config->method, method)
                   : TD_OK;
    for (size_t i = 0; i < TD_COUNT(decisive_keys); i++) {
        const json_t *ours = json_object_get(config->settings, decisive_keys[i]);
        const json_t *theirs = json_object_get(settings, decisive_keys[i]);
        if (td_quant_is_set(ours) && td_quant_is_set(theirs) && !json_equal(ours, theirs))
            return td_fail(err, TD_NEEDS_SCALES, "config.json and %s disagree on %s",
                           is_in_config(place) ? "a part of it" : places[place].file,
                           decisive_keys[i]);
    }
    for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at)) {
        const json_t *ours = json_object_get(config->settings, json_object_iter_key(at));
        json_t *theirs = json_object_iter_value(at);
        if ((!ours || json_is_null(ours)) &&
            json_object_set(config->settings, json_object_iter_key(at), theirs) != 0)
            return td_fail_memory(err);
    }
    return TD_OK;
}

static td_status adopt_from_parts(td_quant_config *config, json_t *parent, size_t place,
                                  td_error *err)
{
    for (void *at = json_object_iter(parent); at; at = json_object_iter_next(parent, at)) {
        json_t *part = json_object_iter_value(at);
        json_t *settings = json_object_get(part, places[place].key);
        if (td_starts_with(json_object_iter_key(at), "quantization"))
            continue;
        if (json_object_size(settings))
            TD_TRY(adopt(config, settings, place, err));
        TD_TRY(adopt_from_parts(config, part, place, err));
    }
    return TD_OK;
}

static bool says_fp4_experts(const json_t *object)
{
    return strcmp(td_quant_text(object, "expert_dtype", ""), "fp4") == 0;
}

static td_status read_side_files(td_quant_config *config, const td_model *model, td_error *err)
{
    td_status status = TD_OK;
    json_t *root = NULL;
    for (size_t i = 0; i < TD_COUNT(places) && status == TD_OK; i++) {
        if (!i || strcmp(places[i].file, places[i - 1].file) != 0) {
            json_decref(root);
            root = NULL;
            status = read_json(&root, model, places[i].file, err);
        }
        json_t *settings = places[i].key ? json_object_get(root, places[i].key) : root;
        config->has_fp4_experts |=
            says_fp4_experts(root) || says_fp4_experts(json_object_get(root, "text_config"));
        if (json_object_size(settings))
            status = adopt(config, settings, i, err);
        if (status == TD_OK && is_in_config(i) && !places[i].implied_method)
            status = adopt_from_parts(config, root, i, err);
    }
    config->has_fp4_experts |= says_fp4_experts(config->settings);
    json_decref(root);
    return status;
}

/* The value is a JSON string that holds JSON. */
static td_status parse_comfy(td_quant_config *config, const char *value, td_error *err)
{
    json_t *outer, *inner = NULL;
    TD_TRY(td_side_json_parse(&outer, td_text_of(value), comfy_key, err));
    td_status status = TD_OK;
    if (json_is_string(outer))
        status = td_side_json_parse(&inner, td_text_of(json_string_value(outer)), comfy_key, err);
    config->comfy = json_incref(json_object_get(inner ? inner : outer, "layers"));
    json_decref(inner);
    json_decref(outer);
    if (status == TD_OK && !json_is_object(config->comfy))
        return td_fail(err, TD_NEEDS_SCALES, "its %s lists no layers", comfy_key);
    return status;
}

static td_status read_comfy(td_quant_config *config, const td_model *model, td_error *err)
{
    td_meta meta = {.only_key = td_text_of(comfy_key)};
    td_status status = td_model_read_meta(&meta, model, err);
    if (status == TD_OK && td_meta_find(&meta, comfy_key))
        status = parse_comfy(config, td_meta_find(&meta, comfy_key), err);
    td_meta_free(&meta);
    return status;
}

td_status td_quant_config_read(td_quant_config *config, const td_model *model, td_error *err)
{
    td_status status = read_side_files(config, model, err);
    if (status == TD_OK && strcmp(model->format, "safetensors") == 0)
        status = read_comfy(config, model, err);
    if (status != TD_NEEDS_SCALES && status != TD_INVALID_MODEL)
        return status;
    config->unreadable = *err;
    config->unreadable.code = TD_NEEDS_SCALES;
    return TD_OK;
}

void td_quant_config_free(td_quant_config *config)
{
    json_decref(config->settings);
    json_decref(config->comfy);
}
