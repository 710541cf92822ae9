#include "core/export/metadata.h"

#include <fnmatch.h>

#include "core/base/util.h"
#include "core/json/json.h"
#include "core/json/parse.h"

/* Of the header's 100 MB, as JSON text. The rest is for the tensors. */
enum { MAX_METADATA_BYTES = 64 * 1000 * 1000 };

static const struct {
    const char *glob;
    unsigned falsified_by;
} perishable_keys[] = {
    {"general.alignment", TD_CHANGED_FILE}, /* GGUF */
    {"split.no", TD_CHANGED_FILE},
    {"split.count", TD_CHANGED_FILE},
    {"split.tensors.count", TD_CHANGED_FILE},
    {"DCP_SHARDING_INFO", TD_CHANGED_FILE}, /* it would mark the whole tensors as pieces */
    {"DCP_VERSION", TD_CHANGED_FILE},
    {"dcp_custom_metadata", TD_CHANGED_FILE},
    {"modelspec.hash_*", TD_CHANGED_DATA},
    {"sshs_*_hash", TD_CHANGED_DATA}, /* kohya */
    {"general.file_type", TD_CHANGED_TYPES},
    {"general.quantiz*", TD_CHANGED_TYPES},
    {"_quantization_metadata", TD_CHANGED_TYPES}, /* ComfyUI */
    {"quantiz*", TD_CHANGED_TYPES},               /* quantization_config, quantize.imatrix.file */
    {"quant_*", TD_CHANGED_TYPES},
    {"gptq_*", TD_CHANGED_TYPES},
    {"group_size", TD_CHANGED_TYPES},
    {"torch_dtype", TD_CHANGED_TYPES},
    {"tokenizer.*", TD_CHANGED_NAMES}, /* transformers keeps these in files of their own */
};

static bool stays_true(const char *key, unsigned changes)
{
    for (size_t i = 0; i < TD_COUNT(perishable_keys); i++)
        if (changes & perishable_keys[i].falsified_by && !fnmatch(perishable_keys[i].glob, key, 0))
            return false;
    return true;
}

/* A string is itself, and any other value is its JSON. */
static json_t *as_string(json_t *json_text)
{
    const char *text = json_string_value(json_text);
    if (text[0] != '"')
        return json_incref(json_text);
    json_t *string;
    td_error unused;
    td_json_parse(&string, NULL, td_text_of(text), JSON_DECODE_ANY | JSON_ALLOW_NUL, SIZE_MAX,
                  &unused);
    return string;
}

static json_t *keep_values(json_t *values, unsigned changes)
{
    json_t *kept = json_object();
    td_buffer omitted = {0};
    size_t room = MAX_METADATA_BYTES;
    for (void *at = json_object_iter(values); at; at = json_object_iter_next(values, at)) {
        const char *key = json_object_iter_key(at);
        json_t *value = json_object_iter_value(at);
        size_t bytes = strlen(key) + json_string_length(value);
        if (!stays_true(key, changes))
            continue;
        if (json_string_value(value)[0] != '"')
            bytes *= 2; /* its quotes and backslashes will be escaped */
        if (bytes <= room) {
            room -= bytes;
            kept = td_json_with(kept, key, as_string(value));
        } else {
            td_buffer_printf(&omitted, "%s%.200s", omitted.length ? ", " : "", key);
        }
    }
    if (omitted.length || omitted.failed)
        kept = td_json_with(kept, "tensord.omitted",
                            omitted.failed ? NULL : td_json_text(td_text_in(&omitted)));
    td_buffer_free(&omitted);
    return kept;
}

json_t *td_export_metadata(const td_meta *meta, const td_model *model, unsigned changes)
{
    json_t *strings = keep_values(meta->values, changes);
    /* This names the framework whose conventions the tensors follow, and transformers checks it. */
    if (strcmp(model->format, "pytorch") == 0 || changes & TD_CHANGED_NAMES)
        strings = td_json_with(strings, "format", json_string("pt"));
    return strings;
}
