#include "core/formats/json_cursor.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"

static td_text refill(void *in, uint64_t max)
{
    td_text piece = td_cursor_peek(in, 1);
    piece.length = td_min(piece.length, max);
    td_skip(in, piece.length);
    return piece;
}

void td_json_open(td_json_reader *json, td_cursor *in, uint64_t length)
{
    td_json_reader_init_stream(json, refill, in, td_tell(in), length, TD_MAX_FIELD_BYTES);
}

td_status td_json_open_file(td_json_reader *json, td_cursor *in, td_error *err)
{
    if (td_cursor_size(in) > TD_MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes of JSON", TD_MAX_HEADER_BYTES);
    td_text head = td_cursor_peek(in, 2);
    if (head.length >= 2 && (!head.data[0] || !head.data[1] || (uint8_t)head.data[0] >= 0xFE))
        return td_fail(err, TD_INVALID_MODEL,
                       "its text is UTF-16 or binary; save it as UTF-8 JSON");
    td_json_open(json, in, td_remaining(in));
    return TD_OK;
}

td_status td_json_close(td_json_reader *json, td_status status, td_error *err)
{
    if (status == TD_OK) {
        while (td_json_accept(json, '\0')) /* some writers pad with NULs */
            ;
        td_json_read_end(json);
    }
    td_json_reader_free(json);
    switch (json->failure) {
    case TD_JSON_OK:
        return status;
    case TD_JSON_INVALID:
        return td_fail(err, TD_INVALID_MODEL,
                       "its JSON is invalid near byte %" PRIu64 ": expected %s" TD_CORRUPT,
                       json->failure_offset, json->expected);
    case TD_JSON_TOO_DEEP:
        return td_fail_limit(err, "levels of nesting", TD_MAX_NESTING);
    case TD_JSON_TOO_LARGE:
        return td_fail_limit(err, "bytes in one string", TD_MAX_FIELD_BYTES);
    default:
        return td_fail_memory(err);
    }
}

/* These are not JSON, but Python writes and reads them. */
static bool is_python_float(td_text word)
{
    return td_text_is(word, "NaN") || td_text_is(word, "Infinity") || td_text_is(word, "-Infinity");
}

static void report_scalar(td_meta *out, td_json_reader *json, td_json_token token)
{
    td_text text = td_text_in(&json->text);
    int64_t integer;
    uint64_t natural;
    if (token == TD_JSON_STRING)
        td_meta_text(out, text.data, text.length);
    else if (token == TD_JSON_NULL)
        td_meta_null(out);
    else if (token == TD_JSON_TRUE || token == TD_JSON_FALSE)
        td_meta_bool(out, token == TD_JSON_TRUE);
    else if (token == TD_JSON_OTHER && !is_python_float(text))
        td_json_expected(json, "a value");
    else if (td_parse_u64(&natural, text))
        td_meta_uint(out, natural);
    else if (td_parse_i64(&integer, text))
        td_meta_int(out, integer);
    else
        td_meta_float(out, strtod(text.data, NULL));
}

static void read_nested(td_json_reader *json, td_meta *out, int depth)
{
    td_json_token token = td_json_read_token(json);
    if (token != TD_JSON_OBJECT && token != TD_JSON_ARRAY) {
        report_scalar(out, json, token);
    } else if (depth == TD_MAX_NESTING) {
        td_json_fail(json, TD_JSON_TOO_DEEP);
    } else if (token == TD_JSON_OBJECT) {
        for (td_meta_begin_map(out); td_json_next_key(json);) {
            td_meta_key(out, td_buffer_text(&json->text), json->text.length);
            read_nested(json, out, depth + 1);
        }
        td_meta_end(out);
    } else {
        for (td_meta_begin_list(out); td_json_next_item(json);)
            read_nested(json, out, depth + 1);
        td_meta_end(out);
    }
}

void td_json_read_value(td_json_reader *json, td_meta *out)
{
    read_nested(json, out, 0);
}
