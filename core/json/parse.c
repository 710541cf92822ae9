/* The text is read twice: once to add up the size of its tree, and once to build it. */
#include "core/json/parse.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/util.h"

enum { MAX_DEPTH = 2048, MAX_SAFE_DIGITS = 18 };

/* The most that jansson allocates for each thing, with malloc's overhead. Keys and strings take
 * their length besides. A member or item includes three slots of its table, because the table
 * doubles and the old one is freed last. tests/unit/test_json_parse.c checks these. */
enum {
    OBJECT_BYTES = 224,
    MEMBER_BYTES = 80 + 3 * 16,
    ARRAY_BYTES = 128,
    ITEM_BYTES = 3 * 8,
    STRING_BYTES = 80,
    NUMBER_BYTES = 32,
    MAX_TREE_BYTES_PER_BYTE = (OBJECT_BYTES + ITEM_BYTES) / 3 + 1, /* for "{}," */
};

size_t td_json_parse_max_memory(size_t length, size_t budget)
{
    /* The reader's buffer doubles too, and one string may be the whole text. */
    size_t reader_bytes = 3 * length + 1024;
    return td_min(MAX_TREE_BYTES_PER_BYTE * (length + 1), budget) + reader_bytes;
}

/* The word must be terminated. */
static bool is_python_number(td_text word)
{
    size_t sign = word.data[0] == '-', digits = strspn(word.data + sign, "0123456789");
    if (sign + digits == word.length)
        return digits > MAX_SAFE_DIGITS;
    char *end;
    return strspn(word.data, "0123456789+-.eEInfityNa") == word.length &&
           !isfinite(strtod(word.data, &end)) && !*end;
}

const char *td_json_python_number(const json_t *value)
{
    const char *text = json_string_value(value);
    size_t length = json_string_length(value);
    bool is_number = length && !text[0] && is_python_number((td_text){text + 1, length - 1});
    return is_number ? text + 1 : NULL;
}

/* Returns a Python number as the string that stands for it. */
static td_json_token read_token(td_json_reader *json, size_t flags)
{
    td_json_token token = td_json_read_token(json);
    bool may_be_number =
        token == TD_JSON_INTEGER || token == TD_JSON_REAL || token == TD_JSON_OTHER;
    if (may_be_number && flags & TD_JSON_PYTHON_NUMBERS &&
        is_python_number(td_text_in(&json->text))) {
        if (!td_buffer_extend(&json->text, 1)) {
            td_json_fail(json, TD_JSON_NO_MEMORY);
            return TD_JSON_OTHER;
        }
        memmove(json->text.data + 1, json->text.data, json->text.length - 1);
        json->text.data[0] = '\0';
        return TD_JSON_STRING;
    }
    if (token == TD_JSON_OTHER)
        td_json_expected(json, "a value");
    return token;
}

/* ---- The first pass ---- */

static size_t measure(td_json_reader *json, size_t flags, unsigned depth)
{
    if (depth > MAX_DEPTH)
        td_json_fail(json, TD_JSON_TOO_DEEP);
    size_t bytes;
    switch (read_token(json, flags)) {
    case TD_JSON_OBJECT:
        for (bytes = OBJECT_BYTES; td_json_next_key(json);) {
            bytes += MEMBER_BYTES + json->text.length;
            bytes += measure(json, flags, depth + 1);
        }
        return bytes;
    case TD_JSON_ARRAY:
        for (bytes = ARRAY_BYTES; td_json_next_item(json);)
            bytes += ITEM_BYTES + measure(json, flags, depth + 1);
        return bytes;
    case TD_JSON_STRING:
        return STRING_BYTES + json->text.length;
    default:
        return NUMBER_BYTES;
    }
}

/* ---- The second pass ----
 *
 * NULL from jansson means that memory ran out. After any failure the reader stops, and what is
 * returned is only fit to be released. */

static json_t *build(td_json_reader *json, size_t flags);

static bool has_nul(const td_buffer *text)
{
    return strlen(td_buffer_text(text)) < text->length;
}

/* The key is added first, because reading the value overwrites it. Of equal keys the last wins. */
static bool build_member(json_t *object, td_json_reader *json, size_t flags)
{
    const char *key = td_buffer_text(&json->text);
    if (has_nul(&json->text))
        td_json_expected(json, "a key without \\u0000");
    if (flags & JSON_REJECT_DUPLICATES && json_object_get(object, key))
        td_json_expected(json, "a key that is not a duplicate");
    if (json_object_set_new_nocheck(object, key, json_null()) != 0)
        return false;
    void *member = json_object_iter_at(object, key);
    return json_object_iter_set_new(object, member, build(json, flags)) == 0;
}

static json_t *build_number(td_json_reader *json, bool is_integer)
{
    int64_t integer;
    if (is_integer && td_parse_i64(&integer, td_text_in(&json->text)))
        return json_integer(integer);
    double real = strtod(json->text.data, NULL);
    if (!is_integer && isfinite(real))
        return json_real(real);
    td_json_expected(json, "a number that fits in 64 bits");
    return NULL;
}

static json_t *build(td_json_reader *json, size_t flags)
{
    json_t *value;
    td_json_token token = read_token(json, flags);
    switch (token) {
    case TD_JSON_OBJECT:
        for (value = json_object(); value && td_json_next_key(json);)
            if (!build_member(value, json, flags))
                td_json_fail(json, TD_JSON_NO_MEMORY);
        return value;
    case TD_JSON_ARRAY:
        for (value = json_array(); value && td_json_next_item(json);)
            if (json_array_append_new(value, build(json, flags)) != 0)
                td_json_fail(json, TD_JSON_NO_MEMORY);
        return value;
    case TD_JSON_STRING:
        if (!(flags & (JSON_ALLOW_NUL | TD_JSON_PYTHON_NUMBERS)) && has_nul(&json->text))
            td_json_expected(json, "a string without \\u0000");
        return json_stringn_nocheck(td_buffer_text(&json->text), json->text.length);
    case TD_JSON_INTEGER:
    case TD_JSON_REAL:
        return build_number(json, token == TD_JSON_INTEGER && !(flags & JSON_DECODE_INT_AS_REAL));
    default:
        return token == TD_JSON_NULL ? json_null() : json_boolean(token == TD_JSON_TRUE);
    }
}

static void describe(td_json_error *error, const td_json_reader *json, td_text text)
{
    *error = (td_json_error){json->failure, 1, json->failure_offset, "it has too many values"};
    for (size_t i = 0; i < error->offset; i++)
        error->line += text.data[i] == '\n';
    if (json->failure == TD_JSON_INVALID)
        snprintf(error->text, sizeof error->text, "expected %s", json->expected);
    else if (json->failure == TD_JSON_TOO_DEEP)
        snprintf(error->text, sizeof error->text, "it has over %d levels of nesting", MAX_DEPTH);
}

td_status td_json_parse(json_t **value, td_json_error *error, td_text text, size_t flags,
                        size_t budget, td_error *err)
{
    td_json_reader json;
    td_json_reader_init(&json, text);
    if (!(flags & JSON_DECODE_ANY) && td_json_peek(&json) != '{' && td_json_peek(&json) != '[')
        td_json_expected(&json, "an object or an array");
    size_t bytes = measure(&json, flags, 1);
    td_json_read_end(&json);
    if (bytes > budget)
        td_json_fail(&json, TD_JSON_TOO_LARGE);
    td_json_reader_free(&json);

    *value = NULL;
    if (json.failure == TD_JSON_OK) {
        td_json_reader_init(&json, text);
        *value = build(&json, flags);
        td_json_reader_free(&json);
    }
    if (*value && json.failure == TD_JSON_OK)
        return TD_OK;
    json_decref(*value);
    *value = NULL;
    if (json.failure == TD_JSON_OK || json.failure == TD_JSON_NO_MEMORY)
        return td_fail_memory(err);
    if (error)
        describe(error, &json, text);
    return TD_OK;
}
