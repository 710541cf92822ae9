/* safetensors:
 *
 *   | u64 n | JSON header, n bytes | tensor data |
 *
 * The header maps each name to {"dtype", "shape", "data_offsets": [start, end]}. Offsets count from
 * the start of the data. */
#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/json_cursor.h"
#include "core/formats/limits.h"
#include "core/formats/meta.h"
#include "core/formats/registry.h"
#include "kernels/number.h"

enum { LENGTH_BYTES = 8, MAX_DECLARATION_BYTES = 256 };

static const char metadata_key[] = "__metadata__";

typedef struct entry {
    char name[TD_MAX_NAME_BYTES], dtype[64];
    uint64_t shape[TD_MAX_RANK], offsets[2];
    size_t ndim;
} entry;

static bool opens_object(td_text head)
{
    if (head.length <= LENGTH_BYTES)
        return false;
    td_text json = td_text_trim((td_text){head.data + LENGTH_BYTES, head.length - LENGTH_BYTES});
    return json.length && json.data[0] == '{';
}

static bool recognises(td_text head)
{
    return opens_object(head) && td_load_u64(head.data) >= 2 &&
           td_load_u64(head.data) <= TD_MAX_HEADER_BYTES &&
           memchr(head.data + LENGTH_BYTES, '"', head.length - LENGTH_BYTES);
}

static td_status open_header(td_json_reader *json, td_cursor *in, td_error *err)
{
    uint64_t size = td_cursor_size(in);
    if (size <= LENGTH_BYTES)
        return td_fail_truncated(err, size, LENGTH_BYTES + 2);
    if (!opens_object(td_cursor_peek(in, TD_HEAD_BYTES)))
        return td_fail(err, TD_INVALID_MODEL,
                       "this is not a safetensors file: no JSON header starts at byte 8; wait for "
                       "the download to finish, or download it again");
    uint64_t length = td_take_u64(in);
    if (length > TD_MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes of header", TD_MAX_HEADER_BYTES);
    if (length > td_remaining(in))
        return td_fail_truncated(err, size, LENGTH_BYTES + length);
    td_json_open(json, in, length);
    td_json_enter(json, '{');
    return TD_OK;
}

static td_status read_fields(entry *e, td_json_reader *json, td_error *err)
{
    unsigned dtypes = 0, shapes = 0, ranges = 0;
    size_t ends = 0;
    for (td_json_enter(json, '{'); td_json_next_key(json);) {
        td_text key = td_text_in(&json->text);
        if (td_text_is(key, "dtype")) {
            td_text dtype = td_json_read_string(json);
            size_t length = td_min(dtype.length, sizeof e->dtype - 1);
            memcpy(e->dtype, dtype.data, length);
            e->dtype[length] = '\0';
            dtypes += length && strlen(dtype.data) == dtype.length;
        } else if (td_text_is(key, "shape")) {
            e->ndim = td_json_read_sizes(e->shape, TD_MAX_RANK, json);
            shapes++;
        } else if (td_text_is(key, "data_offsets")) {
            ends = td_json_read_sizes(e->offsets, 2, json);
            ranges++;
        } else {
            td_json_read_value(json, NULL);
        }
    }
    if (dtypes != 1 || shapes != 1 || ranges != 1 || ends != 2)
        return td_fail(err, TD_INVALID_MODEL,
                       "it needs one dtype, one shape and a pair of data_offsets" TD_CORRUPT);
    if (e->offsets[0] > e->offsets[1])
        return td_fail(err, TD_INVALID_MODEL, "its data_offsets run backwards" TD_CORRUPT);
    return TD_OK;
}

static td_status add_entry(td_builder *table, const entry *e, size_t name_length, td_error *err)
{
    td_tensor_spec spec = {.struct_size = sizeof spec,
                           .name = e->name,
                           .name_length = name_length,
                           .dtype = e->dtype,
                           .rank = e->ndim,
                           .shape = e->shape,
                           .offset = e->offsets[0],
                           .bytes = e->offsets[1] - e->offsets[0]};
    TD_TRY(td_builder_add(table, &spec, err));

    const td_tensor *added = td_builder_last(table);
    unsigned per_block = td_dtypes[added->dtype].block_elements;
    if (per_block > 1 && td_tensor_elements(added) % per_block != 0)
        return td_fail(err, TD_INVALID_MODEL, "tensor '%.*s' does not fill whole bytes" TD_CORRUPT,
                       TD_SHOW(((td_text){e->name, name_length})));
    return TD_OK;
}

/* A distributed checkpoint says where each piece lies in its whole tensor:
 *
 *   {"name": {"saved_offsets": [0, 64]}, ...}
 *
 * It does not give the whole shapes, so a piece at offset 0 may still be partial. It is whole only
 * if a single process wrote the file, which shows in the file's name. */
static bool holds_whole_tensors(td_text places, const char *file_name)
{
    for (const char *list = places.data; (list = strstr(list, "\"saved_offsets\"")); list++) {
        const char *open = list + strcspn(list, "[");
        if (!*open || open[strspn(open, "[0, \n")] != ']')
            return false;
        list = open;
    }
    return td_matches_any(file_name, "model.safetensors model-[0-9]*-of-[0-9]*.safetensors");
}

static td_status read_starts(td_builder *table, td_json_reader *json, td_error *err)
{
    entry e;
    for (td_json_enter(json, '{'); td_json_next_key(json);) {
        td_text name = td_text_in(&json->text);
        if (name.length > sizeof e.name)
            return td_fail_limit(err, "bytes in a tensor name", TD_MAX_NAME_BYTES);
        name.data = memcpy(e.name, name.data, name.length);
        for (td_json_enter(json, '{'); td_json_next_key(json);) {
            if (!td_text_is(td_text_in(&json->text), "saved_offsets"))
                return td_fail(err, TD_INVALID_MODEL,
                               "it has '%.*s', which tensord does not know; consolidate the "
                               "checkpoint with torch",
                               TD_SHOW(td_text_in(&json->text)));
            e.ndim = td_json_read_sizes(e.shape, TD_MAX_RANK, json);
            if (e.ndim > TD_MAX_RANK)
                return td_fail_limit(err, "axes in a tensor", TD_MAX_RANK);
            TD_TRY(td_builder_mark_piece(table, name, e.shape, e.ndim, err));
        }
    }
    return TD_OK;
}

static td_status read_sharding(td_builder *table, td_text places, td_error *err)
{
    if (holds_whole_tensors(places, td_base_name(table->table->file.name)))
        return TD_OK;
    table->table->holds_pieces = true;
    td_json_reader json;
    td_json_reader_init(&json, places);
    if (td_json_close(&json, read_starts(table, &json, err), err) != TD_OK)
        return td_error_context(err, "its DCP_SHARDING_INFO");
    return TD_OK;
}

static td_status skim_metadata(td_builder *builder, td_json_reader *json, td_error *err)
{
    td_table *table = builder->table;
    if (td_json_peek(json) != '{') {
        td_json_read_value(json, NULL);
        return TD_OK;
    }
    for (td_json_enter(json, '{'); td_json_next_key(json);) {
        td_text key = td_text_in(&json->text);
        bool is_string = td_json_peek(json) == '"';
        if (td_text_is(key, "DCP_SHARDING_INFO") || td_text_is(key, "dcp_custom_metadata")) {
            if (!is_string)
                return td_fail_dcp(err);
            TD_TRY(read_sharding(builder, td_json_read_string(json), err));
        } else if (is_string && !table->declared_architecture &&
                   td_text_is(key, "modelspec.architecture")) {
            table->declared_architecture = td_arena_printf(
                &table->arena, "%.*s", MAX_DECLARATION_BYTES, td_json_read_string(json).data);
        } else {
            td_json_read_value(json, NULL);
        }
    }
    return TD_OK;
}

static td_status read_entries(td_builder *table, td_json_reader *json, uint64_t data_bytes,
                              td_error *err)
{
    uint64_t used = 0, end = 0;
    entry e;
    while (td_json_next_key(json)) {
        td_text name = td_text_in(&json->text);
        if (td_text_is(name, metadata_key)) {
            uint64_t start = td_json_offset(json);
            TD_TRY(skim_metadata(table, json, err));
            table->table->header_memory += TD_META_GROWTH * (td_json_offset(json) - start);
            continue;
        }
        if (name.length > sizeof e.name)
            return td_fail_limit(err, "bytes in a tensor name", TD_MAX_NAME_BYTES);
        name.data = memcpy(e.name, name.data, name.length);
        if (read_fields(&e, json, err) != TD_OK)
            return td_error_context(err, "tensor '%.*s'", TD_SHOW(name));
        TD_TRY(add_entry(table, &e, name.length, err));
        used += e.offsets[1] - e.offsets[0];
        end = td_max(end, e.offsets[1]);
    }
    if (!table->tensors.length && data_bytes)
        return td_fail(err, TD_INVALID_MODEL, "it has data but lists no tensor" TD_CORRUPT);
    if (used < end)
        td_builder_warn(table, "it has %" PRIu64 " unused byte%s between its tensors", end - used,
                        td_plural(end - used));
    if (end < data_bytes)
        td_builder_warn(table, "its last tensor is followed by %" PRIu64 " trailing byte%s",
                        data_bytes - end, td_plural(data_bytes - end));
    return TD_OK;
}

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    td_json_reader json;
    TD_TRY(open_header(&json, in, err));
    uint64_t data_start = td_tell(in) + json.unfetched;
    td_builder_set_data_start(table, data_start);
    td_builder_forbid_overlap(table);
    table->table->header_memory = TD_MAX_NAME_BYTES; /* the tensors' entries are streamed */
    td_status status = read_entries(table, &json, td_cursor_size(in) - data_start, err);
    return td_json_close(&json, status, err);
}

static td_status read_metadata(td_meta *out, td_cursor *in, td_error *err)
{
    td_json_reader json;
    TD_TRY(open_header(&json, in, err));
    while (td_json_next_key(&json)) {
        if (!td_text_is(td_text_in(&json.text), metadata_key) || td_json_peek(&json) != '{') {
            td_json_read_value(&json, NULL);
            continue;
        }
        for (td_json_enter(&json, '{'); td_json_next_key(&json);) {
            td_meta_key(out, td_buffer_text(&json.text), json.text.length);
            td_json_read_value(&json, out);
        }
    }
    return td_json_close(&json, TD_OK, err);
}

const td_format td_format_safetensors = {
    .importer = {.abi = TD_PLUGIN_ABI,
                 .struct_size = sizeof(td_importer),
                 .format = "safetensors",
                 .read_table = read_table,
                 .read_metadata = read_metadata},
    .recognises = recognises,
    .names = (const char *const[]){"*.safetensors", "*.sft", NULL},
    .ends_with_tensors = true,
};
