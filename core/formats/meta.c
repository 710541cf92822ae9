#include "core/formats/meta.h"

#include <stdio.h>
#include <unistd.h>

#include "core/base/util.h"
#include "core/formats/cursor.h"
#include "core/json/json.h"

/* For each common field, the keys that may hold it, best first: GGUF's, the Stability model
 * specification's, kohya's, ONNX's, then plain words. */
static const struct {
    const char *field, *keys[7];
} common_fields[] = {
    {"name",
     {"general.name", "modelspec.title", "ss_output_name", "name", "model_name", "title",
      "graph_name"}},
    {"architecture", {"general.architecture", "modelspec.architecture", "architecture"}},
    {"author", {"general.author", "modelspec.author", "model_author", "author"}},
    {"description", {"general.description", "modelspec.description", "description", "doc_string"}},
    {"license", {"general.license", "modelspec.license", "model_license", "license"}},
    {"producer", {"producer", "producer_name", "general.quantized_by", "modelspec.implementation"}},
};

static void fail_misuse(td_meta *meta)
{
    meta->error.code = td_fail(&meta->error, TD_INVALID_MODEL,
                               "its importer reported metadata keys and values out of order");
}

static bool is_collecting(const td_meta *meta)
{
    return meta && meta->key_wanted && !meta->ignored_depth && meta->error.code == TD_OK;
}

/* Writes what goes before a value, and says whether the value is wanted. */
static bool begin_value(td_meta *meta)
{
    if (!is_collecting(meta))
        return false;
    if (meta->total_bytes + meta->value.length > TD_MAX_METADATA_BYTES) {
        meta->error.code = td_fail_limit(&meta->error, "bytes of metadata", TD_MAX_METADATA_BYTES);
        return false;
    }
    if (!meta->depth)
        return true;

    td_meta_level *level = &meta->levels[meta->depth - 1];
    if (level->is_map) {
        if (!level->awaits_value)
            fail_misuse(meta);
        level->awaits_value = false;
        return meta->error.code == TD_OK;
    }
    if (level->count++ >= TD_META_LIST_HEAD && !meta->only_key.data)
        return false;
    if (level->count > 1)
        td_buffer_puts(&meta->value, ",");
    return true;
}

static void end_value(td_meta *meta)
{
    if (meta->depth)
        return;
    meta->key_wanted = false;
    meta->total_bytes += meta->key.length + meta->value.length;
    if (json_object_size(meta->values) == TD_MAX_METADATA_KEYS)
        meta->error.code = td_fail_limit(&meta->error, "metadata keys", TD_MAX_METADATA_KEYS);
    else if (meta->key.failed || meta->value.failed ||
             json_object_set_new(meta->values, td_buffer_text(&meta->key),
                                 json_stringn_nocheck(meta->value.data, meta->value.length)))
        td_fail_memory(&meta->error);
}

static void begin_top_key(td_meta *meta, td_text key)
{
    td_buffer_truncate(&meta->key, 0);
    td_buffer_truncate(&meta->value, 0);
    td_append_utf8(&meta->key, key);
    if (meta->key.failed)
        td_fail_memory(&meta->error);
    bool is_selected =
        !meta->only_key.data || td_text_compare(td_text_in(&meta->key), meta->only_key) == 0;
    const char *name = td_buffer_text(&meta->key);
    meta->key_wanted = is_selected && !td_meta_find(meta, name);
    meta->is_verbatim = td_starts_with(name, "tokenizer.") || strstr(name, "chat_template");
    meta->secrecy = td_secrecy_of(key);
}

void td_meta_key(td_meta *out, const char *key, size_t length)
{
    td_text text = {length ? key : "", length};
    if (!out || out->ignored_depth)
        return;
    if (!out->depth) {
        begin_top_key(out, text);
        return;
    }
    td_meta_level *level = &out->levels[out->depth - 1];
    if (!level->is_map || level->awaits_value) {
        fail_misuse(out);
        return;
    }
    level->awaits_value = true;
    out->secrecy = (td_secrecy)td_max(level->secrecy, td_secrecy_of(text));
    if (level->count++)
        td_buffer_puts(&out->value, ",");
    td_json_append(&out->value, td_json_text(text));
    td_buffer_puts(&out->value, ":");
}

#define REPORT(meta, append)     \
    do {                         \
        if (begin_value(meta)) { \
            append;              \
            end_value(meta);     \
        }                        \
    } while (0)

enum { MAX_SETTING_NAME = 32 };

static void append_text(td_meta *meta, td_text text)
{
    td_buffer *redacted = &meta->redacted;
    td_buffer_truncate(redacted, 0);
    if (td_is_secret(meta->secrecy, text))
        td_buffer_puts(redacted, TD_REDACTED);
    else if (!meta->is_verbatim)
        td_append_redacted(redacted, text);
    td_json_append(&meta->value, td_json_text(redacted->length ? td_text_in(redacted) : text));
    meta->value.failed |= redacted->failed;
    meta->is_repaired |= meta->is_verbatim && !td_is_utf8(text);

    /* In a list such as ["--token", "abc"], this string may be the name of the next one. */
    if (meta->depth && !meta->is_verbatim) {
        bool is_name = text.length > 2 && text.length <= MAX_SETTING_NAME &&
                       (memcmp(text.data, "--", 2) == 0 || memchr(text.data, '_', text.length));
        meta->secrecy = (td_secrecy)td_max(meta->levels[meta->depth - 1].secrecy,
                                           is_name ? td_secrecy_of(text) : TD_NOT_SECRET);
    }
}

void td_meta_text(td_meta *out, const char *text, size_t length)
{
    REPORT(out, append_text(out, (td_text){length ? text : "", length}));
}

void td_meta_int(td_meta *out, int64_t value)
{
    REPORT(out, td_buffer_printf(&out->value, "%" PRId64, value));
}

void td_meta_uint(td_meta *out, uint64_t value)
{
    REPORT(out, td_buffer_printf(&out->value, "%" PRIu64, value));
}

void td_meta_float(td_meta *out, double value)
{
    REPORT(out, td_json_append_float(&out->value, value));
}

void td_meta_bool(td_meta *out, int value)
{
    REPORT(out, td_buffer_puts(&out->value, value ? "true" : "false"));
}

void td_meta_null(td_meta *out)
{
    REPORT(out, td_buffer_puts(&out->value, "null"));
}

static void begin_container(td_meta *meta, bool is_map)
{
    if (!meta)
        return;
    if (!begin_value(meta)) {
        meta->ignored_depth++;
    } else if (meta->depth == TD_MAX_NESTING) {
        meta->error.code = td_fail_limit(&meta->error, "levels of nesting", TD_MAX_NESTING);
        meta->ignored_depth++;
    } else {
        meta->levels[meta->depth++] = (td_meta_level){
            .start = meta->value.length, .is_map = is_map, .secrecy = meta->secrecy};
        td_buffer_puts(&meta->value, is_map ? "{" : "[");
    }
}

void td_meta_begin_list(td_meta *out)
{
    begin_container(out, false);
}

void td_meta_begin_map(td_meta *out)
{
    begin_container(out, true);
}

/* Turns the list at the end of the text into {"length": ..., "head": list}. */
static void wrap_head(td_buffer *text, const td_meta_level *list)
{
    char prefix[64];
    size_t length =
        (size_t)snprintf(prefix, sizeof prefix, "{\"length\":%" PRIu64 ",\"head\":", list->count);
    size_t list_length = text->length - list->start;
    if (!td_buffer_extend(text, length))
        return;
    memmove(text->data + list->start + length, text->data + list->start, list_length);
    memcpy(text->data + list->start, prefix, length);
    td_buffer_puts(text, "}");
}

void td_meta_end(td_meta *out)
{
    if (!out)
        return;
    if (out->ignored_depth) {
        out->ignored_depth--;
        return;
    }
    if (!out->depth || out->levels[out->depth - 1].awaits_value) {
        if (out->error.code == TD_OK)
            fail_misuse(out);
        return;
    }
    const td_meta_level *level = &out->levels[--out->depth];
    out->secrecy = out->depth ? level[-1].secrecy : TD_NOT_SECRET;
    td_buffer_puts(&out->value, level->is_map ? "}" : "]");
    if (!level->is_map && level->count > TD_META_LIST_HEAD && !out->only_key.data)
        wrap_head(&out->value, level);
    end_value(out);
}

td_status td_meta_read(td_meta *meta, const td_table *table, td_error *err)
{
    if (!meta->values)
        meta->values = json_object();
    if (!meta->values)
        return td_fail_memory(err);
    if (!table->importer->read_metadata)
        return TD_OK;

    int fd;
    TD_TRY(td_file_open(&fd, &table->file, err));
    td_cursor in;
    td_cursor_init(&in, &table->file, fd);
    td_status status = td_importer_result(table->importer->read_metadata(meta, &in, err), &in, err);
    td_cursor_free(&in);
    if (td_file_check_unwritten(&table->file, fd, err) != TD_OK)
        status = err->code;
    close(fd);

    if (meta->error.code == TD_OK && (meta->depth || meta->ignored_depth))
        fail_misuse(meta);
    return status == TD_OK && meta->error.code != TD_OK ? (*err = meta->error).code : status;
}

uint64_t td_meta_memory(const td_meta *meta)
{
    enum { BYTES_FOR_A_KEY = 192 }; /* in jansson */
    return meta->total_bytes + meta->value.capacity + meta->redacted.capacity +
           json_object_size(meta->values) * BYTES_FOR_A_KEY;
}

void td_meta_free(td_meta *meta)
{
    json_decref(meta->values);
    td_buffer_free(&meta->key);
    td_buffer_free(&meta->value);
    td_buffer_free(&meta->redacted);
}

const char *td_meta_find(const td_meta *meta, const char *key)
{
    return json_string_value(json_object_get(meta->values, key));
}

void td_meta_append_raw(td_buffer *out, const td_meta *meta)
{
    const char *separator = "";
    td_buffer_puts(out, "{");
    for (void *at = json_object_iter(meta->values); at;
         at = json_object_iter_next(meta->values, at), separator = ",") {
        td_buffer_puts(out, separator);
        td_json_append(out, td_json_string(json_object_iter_key(at)));
        td_buffer_printf(out, ":%s", json_string_value(json_object_iter_value(at)));
    }
    td_buffer_puts(out, "}");
}

void td_meta_append_common(td_buffer *out, const td_meta *meta)
{
    for (size_t f = 0; f < TD_COUNT(common_fields); f++) {
        const char *const *keys = common_fields[f].keys, *found = NULL;
        for (size_t k = 0; !found && k < TD_COUNT(common_fields[f].keys) && keys[k]; k++) {
            const char *value = td_meta_find(meta, keys[k]);
            if (value && value[0] == '"' && value[1] != '"') /* a string that is not empty */
                found = value;
        }
        td_buffer_printf(out, "%s\"%s\":%s", f ? "," : "{", common_fields[f].field,
                         found ? found : "null");
    }
    td_buffer_puts(out, "}");
}
