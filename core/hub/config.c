#include "core/hub/config.h"

#include "core/base/util.h"
#include "core/model/side_json.h"

/* transformers read the second before version 4.56. */
static const char *const dtype_keys[] = {"dtype", "torch_dtype"};

static const char *torch_name(td_dtype dtype)
{
    return dtype == TD_F32 ? "float32" : dtype == TD_F16 ? "float16" : "bfloat16";
}

/* Configs of parts, such as text_config, may have settings of their own. False without memory. */
static bool adjust(json_t *config, td_dtype dtype, bool adds_keys)
{
    bool done = true;
    for (size_t i = 0; i < TD_COUNT(dtype_keys); i++)
        if (adds_keys || json_is_string(json_object_get(config, dtype_keys[i])))
            done &= json_object_set_new(config, dtype_keys[i], json_string(torch_name(dtype))) == 0;
    for (void *at = json_object_iter(config); at; at = json_object_iter_next(config, at)) {
        json_t *part = json_object_iter_value(at);
        const char *key = json_object_iter_key(at);
        if ((td_ends_with(key, "_config") && !td_starts_with(key, "quantization")) ||
            json_object_get(part, "model_type"))
            done &= adjust(part, dtype, false);
    }
    return done;
}

td_status td_append_converted_config(td_buffer *out, json_t *config, td_dtype dtype, td_error *err)
{
    json_object_del(config, "transformers_weights"); /* names the stored file */
    if (!adjust(config, dtype, true))
        return td_fail_memory(err);
    td_side_json_append(out, config);
    return TD_OK;
}
