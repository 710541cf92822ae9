#include "core/hub/config.h"

#include "core/base/util.h"
#include "core/catalog/side_json.h"
#include "core/quant/config.h"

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
    td_quant_config_remove(config);
    for (size_t i = 0; i < TD_COUNT(dtype_keys); i++)
        if (adds_keys || json_is_string(json_object_get(config, dtype_keys[i])))
            done &= json_object_set_new(config, dtype_keys[i], json_string(torch_name(dtype))) == 0;
    for (void *at = json_object_iter(config); at; at = json_object_iter_next(config, at)) {
        json_t *part = json_object_iter_value(at);
        if (td_ends_with(json_object_iter_key(at), "_config") ||
            json_object_get(part, "model_type"))
            done &= adjust(part, dtype, false);
    }
    return done;
}

td_status td_append_converted_config(td_buffer *out, const td_model *model, td_dtype dtype,
                                     td_error *err)
{
    json_t *config;
    TD_TRY(td_side_json_read(&config, model, "config.json", err));
    td_status status = TD_OK;
    json_object_del(config, "transformers_weights"); /* names the stored file */
    if (!json_is_object(config))
        status = td_fail(err, TD_INVALID_MODEL, "config.json is not a JSON object");
    else if (!adjust(config, dtype, true))
        status = td_fail_memory(err);
    else
        td_side_json_append(out, config);
    json_decref(config);
    return status;
}
