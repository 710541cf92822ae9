#include "core/form/adapter.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "core/json/json.h"
#include "core/model/side_json.h"
#include "core/quant/config.h"

// clang-format off
/* From LoraConfig in peft 0.22. Any other setting must be off. */
static const char known_settings[] =
    /* applied */
    "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights use_dora "
    "lora_bias trainable_token_indices target_parameters ensure_weight_tying "
    /* shown by the tensors themselves, or by the base's */
    "target_modules exclude_modules layers_to_transform layers_pattern bias modules_to_save "
    "modules_to_tie target_modules_to_tie fan_in_fan_out "
    /* about training, or about where it came from */
    "lora_dropout eva_config velora_config runtime_config inference_mode task_type auto_mapping "
    "peft_version base_model_name_or_path revision "
    /* the same, from early versions and from ms-swift; PEFT ignores them */
    "merge_weights lora_dtype lorap_lr_ratio lorap_emb_lr "
    /* details that do nothing without a setting that is refused */
    "loftq_config corda_config astra_config lora_ga_config megatron_core qalora_group_size";

/* The others, such as pissa, olora and loftq, train against a base that they have changed. */
static const char plain_inits[] = "[Gg]aussian orthogonal eva mica nora";
// clang-format on

static const char peft_prefix[] = "base_model.model.";

td_status td_read_keys(json_t **values, const td_model *model, const char *globs, td_error *err)
{
    td_meta meta = {0};
    td_status status = td_model_read_meta(&meta, model, err);
    *values = json_object();
    for (void *at = json_object_iter(meta.values); at && status == TD_OK;
         at = json_object_iter_next(meta.values, at)) {
        const char *key = json_object_iter_key(at), *text = td_meta_find(&meta, key);
        json_t *value;
        if (text && td_matches_any(key, globs) &&
            (status = td_side_json_parse(&value, td_text_of(text), key, err)) == TD_OK)
            *values = td_json_with(*values, key, value);
    }
    td_meta_free(&meta);
    return status == TD_OK && !*values ? td_fail_memory(err) : status;
}

/* ---- PEFT's settings ---- */

bool td_peft_is_on(const td_peft *peft, const char *key)
{
    return peft && td_quant_is_set(json_object_get(peft->json, key));
}

static td_status check_settings(const json_t *json, td_error *err)
{
    const char *type = td_quant_text(json, "peft_type", "not given");
    if (strcmp(type, "LORA") != 0)
        return td_fail(err, TD_CANNOT_MERGE,
                       "peft_type is %.100s, and only LORA can be merged; use PEFT's "
                       "merge_and_unload",
                       type);
    const json_t *init = json_object_get(json, "init_lora_weights");
    const char *method = td_quant_text(json, "init_lora_weights", "?");
    if (init && !json_is_boolean(init) && !json_is_null(init) &&
        !td_matches_any(method, plain_inits))
        return td_fail(err, TD_CANNOT_MERGE,
                       "init_lora_weights is '%.100s', which is not known to leave the base "
                       "unchanged; save it with path_initial_model_for_weight_conversion",
                       method);
    for (void *at = json_object_iter((json_t *)json); at;
         at = json_object_iter_next((json_t *)json, at)) {
        const char *key = json_object_iter_key(at);
        const json_t *value = json_object_iter_value(at);
        /* PEFT takes an empty map for a variant with its default settings. */
        bool is_on = td_quant_is_set(value) ||
                     (json_is_object(value) &&
                      td_matches_any(key, "kasa_config arrow_config monteclora_config use_bdlora"));
        if (is_on && !td_matches_any(key, known_settings))
            return td_fail(err, TD_CANNOT_MERGE,
                           "the setting %.100s is on, and tensord cannot apply it; merge it with "
                           "PEFT",
                           key);
    }
    return TD_OK;
}

static td_status read_peft(td_peft *peft, td_arena *arena, td_error *err)
{
    TD_TRY(check_settings(peft->json, err));
    const struct {
        const char *key;
        td_patterns *patterns;
    } lists[] = {{"rank_pattern", &peft->ranks},
                 {"alpha_pattern", &peft->alphas},
                 {"target_parameters", &peft->parameters},
                 {"trainable_token_indices", &peft->token_indices}};
    for (size_t i = 0; i < TD_COUNT(lists); i++) {
        const json_t *json = json_object_get(peft->json, lists[i].key);
        if (lists[i].patterns == &peft->token_indices && json_is_array(json))
            continue; /* one list, for every table */
        if (td_quant_is_set(json) && !json_is_object(json) && !json_is_array(json))
            return td_fail(err, TD_CANNOT_MERGE, "%s is neither a map nor a list", lists[i].key);
        if (td_patterns_read(lists[i].patterns, json, arena, err) != TD_OK)
            return td_error_context(err, "%s", lists[i].key);
    }
    return TD_OK;
}

td_status td_adapter_peft(const td_peft **peft, td_text *path, const td_adapter *adapter,
                          td_text module, td_error *err)
{
    *peft = NULL;
    *path = module;
    for (const td_peft *part = adapter->parts; part < adapter->parts + adapter->part_count; part++)
        if (td_text_starts_with(module, part->prefix) && (!*peft || part->prefix.length))
            *peft = part;
    if (!*peft && adapter->part_count)
        return td_fail(err, TD_CANNOT_MERGE,
                       "lora_adapter_metadata has no settings for it, so its alpha is unknown");
    size_t skip = *peft ? (*peft)->prefix.length : 0;
    if (td_text_starts_with(module, td_text_of(peft_prefix)))
        skip = strlen(peft_prefix);
    *path = (td_text){module.data + skip, module.length - skip};
    return TD_OK;
}

static td_status find_number(double *number, const td_peft *peft, const td_patterns *patterns,
                             const char *key, td_text path, td_error *err)
{
    const json_t *value;
    TD_TRY(td_patterns_find(&value, patterns, path, err));
    if (!value)
        value = json_object_get(peft->json, key);
    *number = json_number_value(value);
    return json_is_number(value)
               ? TD_OK
               : td_fail(err, TD_CANNOT_MERGE, "the settings give no number for its %s", key);
}

td_status td_peft_scale(double *scale, const td_peft *peft, td_text path, const char *parameter,
                        uint64_t rank, td_error *err)
{
    /* Where a parameter is the target, patterns see its name after the module's. */
    td_text wrapper = td_text_of(".base_layer");
    while (path.length > wrapper.length &&
           memcmp(path.data + path.length - wrapper.length, wrapper.data, wrapper.length) == 0)
        path.length -= wrapper.length;
    char longer[TD_MAX_NAME_BYTES + 32];
    snprintf(longer, sizeof longer, "%.*s.%s", (int)path.length, path.data,
             parameter ? parameter : "weight");
    const json_t *target;
    TD_TRY(td_patterns_find(&target, &peft->parameters, td_text_of(longer), err));
    if (parameter || target)
        path = td_text_of(longer);

    double stated, alpha;
    TD_TRY(find_number(&stated, peft, &peft->ranks, "r", path, err));
    TD_TRY(find_number(&alpha, peft, &peft->alphas, "lora_alpha", path, err));
    if (stated != (double)rank)
        return td_fail(err, TD_CANNOT_MERGE,
                       "its rank is %" PRIu64 ", but r and rank_pattern say %g; use the settings "
                       "that were saved with it",
                       rank, stated);
    *scale = alpha / (td_peft_is_on(peft, "use_rslora") ? sqrt(stated) : stated);
    return TD_OK;
}

/* ---- Where the settings are ---- */

/* diffusers writes "unet.r" for the tensors that begin with "unet.". */
static td_status split_by_prefix(td_adapter *adapter, json_t *all, td_error *err)
{
    if (!json_is_object(all))
        return td_fail(err, TD_CANNOT_MERGE, "lora_adapter_metadata is not a JSON object");
    for (void *at = json_object_iter(all); at; at = json_object_iter_next(all, at)) {
        const char *key = json_object_iter_key(at), *dot = strchr(key, '.');
        td_text prefix = {key, dot ? (size_t)(dot + 1 - key) : 0};
        td_peft *part = adapter->parts, *end = part + adapter->part_count;
        while (part < end && td_text_compare(part->prefix, prefix) != 0)
            part++;
        if (part == adapter->parts + TD_MAX_PEFT_PARTS)
            return td_fail(err, TD_CANNOT_MERGE,
                           "lora_adapter_metadata has settings for more than %d models",
                           TD_MAX_PEFT_PARTS);
        if (part == end) {
            prefix.data = td_arena_text(&adapter->arena, key, prefix.length);
            /* diffusers makes a LoraConfig of them, whether or not they say so. */
            json_t *json = td_json_with(json_object(), "peft_type", json_string("LORA"));
            adapter->parts[adapter->part_count++] = (td_peft){prefix, .json = json};
        }
        if (!prefix.data ||
            json_object_set(part->json, key + prefix.length, json_object_iter_value(at)) != 0)
            return td_fail_memory(err);
    }
    return TD_OK;
}

static td_status read_diffusers(td_adapter *adapter, const json_t *keys, td_error *err)
{
    const char *key = "lora_adapter_metadata", *text = td_quant_text(keys, key, NULL);
    if (!text)
        return TD_OK;
    json_t *all;
    TD_TRY(td_side_json_parse(&all, td_text_of(text), key, err));
    td_status status = split_by_prefix(adapter, all, err);
    json_decref(all);
    return status;
}

static td_status read_gguf(td_adapter *adapter, const json_t *keys, td_error *err)
{
    if (strcmp(td_quant_text(keys, "general.type", ""), "adapter") != 0 ||
        strcmp(td_quant_text(keys, "adapter.type", ""), "lora") != 0)
        return td_fail(err, TD_CANNOT_MERGE,
                       "it is no GGUF LoRA, whose general.type is adapter and adapter.type lora");
    for (void *at = json_object_iter((json_t *)keys); at;
         at = json_object_iter_next((json_t *)keys, at)) {
        const char *key = json_object_iter_key(at);
        if (!td_matches_any(key, "general.* adapter.type adapter.lora.alpha "
                                 "adapter.lora.task_name adapter.lora.prompt_prefix"))
            return td_fail(err, TD_CANNOT_MERGE,
                           "it has the key %.100s, which tensord cannot apply; run it unmerged",
                           key);
    }
    const json_t *alpha = json_object_get(keys, "adapter.lora.alpha");
    if (alpha && !json_is_number(alpha))
        return td_fail(err, TD_CANNOT_MERGE, "adapter.lora.alpha is not a number");
    adapter->alpha = (float)json_number_value(alpha);
    adapter->is_from_ollama = strcmp(td_quant_text(keys, "general.version", ""), "v0.2") == 0;
    snprintf(adapter->architecture, sizeof adapter->architecture, "%s",
             td_quant_text(keys, "general.architecture", ""));
    return TD_OK;
}

/* Every model of a folder has its adapter_config.json, which may be another's. */
static td_status read_config(td_adapter *adapter, td_error *err)
{
    const td_model *model = adapter->lora.model;
    size_t at = td_model_seek(model, td_text_of(peft_prefix));
    bool has_prefix =
        at < model->tensor_count && td_starts_with(model->tensors[at].name, peft_prefix);
    if (!has_prefix && !td_starts_with(td_base_name(model->id), "adapter_model"))
        return TD_OK;
    json_t *config;
    TD_TRY(td_side_json_read(&config, model, "adapter_config.json", err));
    if (!json_is_object(config) && td_model_file(model, td_text_of("adapter_config.json"))) {
        json_decref(config);
        return td_fail(err, TD_CANNOT_MERGE,
                       "adapter_config.json is empty or not a JSON object; copy it again");
    }
    if (!config)
        return td_fail(err, TD_CANNOT_MERGE,
                       "it has PEFT's names but no adapter_config.json, so lora_alpha is unknown; "
                       "put that file beside it");
    adapter->parts[adapter->part_count++] = (td_peft){td_text_of(""), .json = config};
    adapter->has_config = true;
    return TD_OK;
}

static td_status read_settings(td_adapter *adapter, td_error *err)
{
    json_t *keys;
    td_status status = td_read_keys(&keys, adapter->lora.model,
                                    "lora_adapter_metadata adapter.* general.type general.version "
                                    "general.architecture",
                                    err);
    if (status == TD_OK)
        status = (adapter->is_gguf ? read_gguf : read_diffusers)(adapter, keys, err);
    json_decref(keys);
    TD_TRY(status);
    if (!adapter->is_gguf && !adapter->part_count)
        TD_TRY(read_config(adapter, err));
    for (size_t i = 0; i < adapter->part_count; i++)
        TD_TRY(read_peft(&adapter->parts[i], &adapter->arena, err));
    return TD_OK;
}

td_status td_adapter_read(td_adapter *adapter, td_lora lora, td_error *err)
{
    *adapter = (td_adapter){lora, .is_gguf = strcmp(lora.model->format, "gguf") == 0};
    td_status status = read_settings(adapter, err);
    if (status == TD_INVALID_MODEL) /* its settings are at fault, and not the model asked for */
        status = err->code = TD_CANNOT_MERGE;
    TD_TRY(status);
    if (!lora.model->tensor_count || (!lora.model->kind.is_delta && !adapter->has_config))
        return td_fail(err, TD_CANNOT_MERGE, "it is %s, with no LoRA's tensors; name an adapter",
                       lora.model->kind.name);
    return TD_OK;
}

void td_adapter_free(td_adapter *adapter)
{
    for (size_t i = 0; i < adapter->part_count; i++)
        json_decref(adapter->parts[i].json);
    td_arena_free(&adapter->arena);
}
