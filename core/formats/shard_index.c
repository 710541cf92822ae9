/* Hugging Face's shard index: {"weight_map": {"tensor name": "shard file", ...}}. */
#include "core/formats/builder.h"
#include "core/formats/json_cursor.h"
#include "core/formats/limits.h"
#include "core/formats/registry.h"

static td_status read_weight_map(td_builder *table, td_json_reader *json, td_error *err)
{
    char name[TD_MAX_NAME_BYTES];
    for (td_json_enter(json, '{'); td_json_next_key(json);) {
        size_t length = json->text.length;
        if (length > sizeof name)
            return td_fail_limit(err, "bytes in a tensor name", TD_MAX_NAME_BYTES);
        memcpy(name, td_buffer_text(&json->text), length);
        td_text file = td_json_read_string(json);
        if (strlen(file.data) != file.length)
            return td_fail(err, TD_INVALID_MODEL, "a shard's name holds a NUL" TD_CORRUPT);
        TD_TRY(td_builder_place(table, (td_text){name, length}, file.data, err));
    }
    return TD_OK;
}

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    td_json_reader json;
    TD_TRY(td_json_open_file(&json, in, err));
    td_status status = TD_OK;
    for (td_json_enter(&json, '{'); status == TD_OK && td_json_next_key(&json);) {
        if (td_text_is(td_text_in(&json.text), "weight_map"))
            status = read_weight_map(table, &json, err);
        else
            td_json_read_value(&json, NULL);
    }
    TD_TRY(td_json_close(&json, status, err));
    if (!table->placements.length)
        return td_fail(err, TD_INVALID_MODEL,
                       "the index has no weight_map that names a shard; download it again");
    return TD_OK;
}

const td_importer td_shard_index_importer = {.abi = TD_PLUGIN_ABI,
                                             .struct_size = sizeof(td_importer),
                                             .format = "index",
                                             .read_table = read_table};
