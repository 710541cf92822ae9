#include "core/export/heads.h"

#include <stdio.h>

#include "core/base/util.h"
#include "core/formats/meta.h"
#include "core/json/parse.h"
#include "core/model/side_json.h"

enum { MAX_HEADS = 1 << 20, MAX_KEY_BYTES = 256 };

/* As reals, so that one huge integer in a list does not spoil it. */
static const size_t json_flags = JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;

static uint64_t common_divisor(uint64_t a, uint64_t b)
{
    return b ? common_divisor(b, a % b) : a;
}

/* A number, or a list with one for each layer, where 0 marks a layer without attention. */
static uint64_t count_of(const json_t *value)
{
    double number = json_number_value(value);
    uint64_t count = number >= 1 && number <= MAX_HEADS ? (uint64_t)number : 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_is_number(json_array_get(value, i)))
            count = common_divisor(count, count_of(json_array_get(value, i)));
    return count;
}

static td_heads heads_of(const json_t *query, const json_t *key_value)
{
    return (td_heads){count_of(query),
                      count_of(key_value && !json_is_null(key_value) ? key_value : query)};
}

/* *value is NULL if the key is absent. */
static td_status parse_key(json_t **value, const td_meta *meta, const char *key, td_error *err)
{
    const char *text = td_meta_find(meta, key);
    *value = NULL;
    return text
               ? td_json_parse(value, NULL, td_text_of(text), json_flags, TD_JSON_SMALL_BUDGET, err)
               : TD_OK;
}

static td_status read_gguf_count(json_t **count, const td_context *context,
                                 const td_tensor_set *set, const json_t *architecture,
                                 const char *name, td_error *err)
{
    char key[MAX_KEY_BYTES];
    snprintf(key, sizeof key, "%.200s.attention.%s", json_string_value(architecture), name);
    const td_meta *meta; /* of this key alone, or a long list would be shortened */
    TD_TRY(td_set_metadata(&meta, context, set, td_text_of(key), err));
    TD_TRY(parse_key(count, meta, key, err));
    if (!json_is_string(*count))
        return TD_OK;
    json_t *text = *count; /* as it is in the export of a GGUF */
    td_status status = td_json_parse(count, NULL, td_text_of(json_string_value(text)), json_flags,
                                     TD_JSON_SMALL_BUDGET, err);
    json_decref(text);
    return status;
}

static td_status read_from_metadata(td_heads *heads, const td_context *context,
                                    const td_tensor_set *set, td_error *err)
{
    const td_meta *meta;
    json_t *architecture, *query = NULL, *key_value = NULL;
    TD_TRY(td_set_metadata(&meta, context, set, (td_text){0}, err));
    td_status status = parse_key(&architecture, meta, "general.architecture", err);
    if (json_is_string(architecture))
        status = read_gguf_count(&query, context, set, architecture, "head_count", err);
    if (query)
        status = read_gguf_count(&key_value, context, set, architecture, "head_count_kv", err);
    *heads = heads_of(query, key_value);
    json_decref(architecture);
    json_decref(query);
    json_decref(key_value);
    return status;
}

td_status td_read_heads(td_heads *heads, const td_context *context, const td_tensor_set *set,
                        td_error *err)
{
    static const struct {
        const char *file, *query, *key_value;
    } configs[] = {
        {"config.json", "num_attention_heads", "num_key_value_heads"},
        {"config.json", "n_head", "n_head_kv"},                    /* GPT-J */
        {"config.json", "attention_heads", "num_key_value_heads"}, /* XGLM */
        {"params.json", "n_heads", "n_kv_heads"},
    };
    TD_TRY(read_from_metadata(heads, context, set, err));
    for (size_t i = 0; i < TD_COUNT(configs) && !heads->query; i++) {
        json_t *config;
        td_status status = td_side_json_read(&config, set->model, configs[i].file, err);
        if (status != TD_OK && status != TD_INVALID_MODEL) /* a broken one leaves them unknown */
            return status;
        const json_t *text = json_object_get(config, "text_config"); /* of a multimodal model */
        if (!json_object_get(text, configs[i].query))
            text = config;
        *heads = heads_of(json_object_get(text, configs[i].query),
                          json_object_get(text, configs[i].key_value));
        json_decref(config);
    }
    return TD_OK;
}
