/* An Ollama manifest: {"layers": [{"mediaType": ..., "digest": "sha256:<hex>"}, ...]}. Each layer
 * becomes a placement of its role ("model", "projector", ...) in its blob's file. */
#include <stdio.h>

#include "core/formats/builder.h"
#include "core/formats/json_cursor.h"
#include "core/formats/limits.h"
#include "core/formats/registry.h"

enum { DIGEST_DIGITS = 64 };

static td_status read_layer(td_builder *table, td_json_reader *json, td_error *err)
{
    static const char media_prefix[] = "application/vnd.ollama.image.", hash_prefix[] = "sha256:";
    char role[32] = "", blob[sizeof hash_prefix + DIGEST_DIGITS] = "";
    for (td_json_enter(json, '{'); td_json_next_key(json);) {
        if (td_text_is(td_text_in(&json->text), "mediaType")) {
            const char *type = td_json_read_string(json).data;
            if (td_starts_with(type, media_prefix))
                snprintf(role, sizeof role, "%s", type + strlen(media_prefix));
        } else if (td_text_is(td_text_in(&json->text), "digest")) {
            td_text digest = td_json_read_string(json);
            if (digest.length == sizeof blob - 1 && td_starts_with(digest.data, hash_prefix) &&
                strspn(digest.data + strlen(hash_prefix), "0123456789abcdef") == DIGEST_DIGITS)
                snprintf(blob, sizeof blob, "sha256-%s", digest.data + strlen(hash_prefix));
        } else {
            td_json_read_value(json, NULL);
        }
    }
    if (!blob[0])
        return td_fail(err, TD_INVALID_MODEL,
                       "a layer's digest is not sha256: and 64 hex digits; `ollama pull` it again");
    return td_builder_place(table, td_text_of(role), blob, err);
}

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    td_json_reader json;
    TD_TRY(td_json_open_file(&json, in, err));
    td_status status = TD_OK;
    for (td_json_enter(&json, '{'); status == TD_OK && td_json_next_key(&json);) {
        if (!td_text_is(td_text_in(&json.text), "layers") || td_json_peek(&json) != '[') {
            td_json_read_value(&json, NULL);
            continue;
        }
        for (td_json_enter(&json, '['); status == TD_OK && td_json_next_item(&json);)
            status = read_layer(table, &json, err);
    }
    return td_json_close(&json, status, err);
}

const td_importer td_ollama_manifest_importer = {.abi = TD_PLUGIN_ABI,
                                                 .struct_size = sizeof(td_importer),
                                                 .format = "manifest",
                                                 .read_table = read_table};
