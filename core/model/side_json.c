#include "core/model/side_json.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/json/json.h"
#include "core/json/parse.h"

enum { MAX_FILE_BYTES = 16 << 20, MAX_SAFE_DIGITS = 18, DEEPEST_INDENT = 8 };

static const char number_letters[] = "0123456789+-.eEInfityNa";

td_status td_side_text_read(td_buffer *text, const td_model *model, const char *name, td_error *err)
{
    const td_file *file = td_model_file(model, td_text_of(name));
    if (!file || !file->stamp.size)
        return TD_OK;
    if (file->stamp.size > MAX_FILE_BYTES)
        return td_fail(err, TD_INVALID_MODEL, "%s is larger than %d bytes", name, MAX_FILE_BYTES);
    if (!td_buffer_extend(text, file->stamp.size))
        return td_fail_memory(err);
    return td_file_read_start(text->data, file, text->length, err);
}

/* Whether Python reads the word as a number, and jansson may not. */
static bool is_python_number(td_text word)
{
    char text[400], *end;
    if (!word.length || word.length >= sizeof text)
        return false;
    memcpy(text, word.data, word.length);
    text[word.length] = '\0';
    size_t digits = strspn(text + (*text == '-'), "0123456789");
    if (digits + (*text == '-') == word.length)
        return digits > MAX_SAFE_DIGITS;
    return !isfinite(strtod(text, &end)) && !*end;
}

/* The length of the string, the word or the other character that the text starts with. */
static size_t token_length(td_text text)
{
    size_t length = 0;
    if (*text.data == '"') {
        for (length = 1; length < text.length && text.data[length] != '"'; length++)
            length += text.data[length] == '\\';
        return td_min(length + 1, text.length);
    }
    while (length < text.length && text.data[length] && strchr(number_letters, text.data[length]))
        length++;
    return td_max(length, 1);
}

static void quote_python_numbers(td_buffer *strict, td_text text)
{
    while (text.length) {
        td_text token = {text.data, token_length(text)};
        if (is_python_number(token))
            td_buffer_printf(strict, "\"\\u0000%.*s\"", (int)token.length, token.data);
        else
            td_buffer_append(strict, token.data, token.length);
        text = (td_text){text.data + token.length, text.length - token.length};
    }
}

td_status td_side_json_parse(json_t **root, td_text text, const char *what, td_error *err)
{
    td_buffer strict = {0};
    json_error_t fault = {0};
    quote_python_numbers(&strict, td_text_skip_bom(text));
    *root = NULL;
    td_status status = strict.failed ? td_fail_memory(err)
                                     : td_json_parse(root, &fault, td_text_in(&strict),
                                                     JSON_DECODE_ANY | JSON_ALLOW_NUL, err);
    td_buffer_free(&strict);
    if (status != TD_OK || *root)
        return status;
    return td_fail(err, TD_INVALID_MODEL, "%s is not valid JSON (line %d)", what, fault.line);
}

td_status td_side_json_read(json_t **root, const td_model *model, const char *name, td_error *err)
{
    td_buffer text = {0};
    *root = NULL;
    td_status status = td_side_text_read(&text, model, name, err);
    if (status == TD_OK && text.length)
        status = td_side_json_parse(root, td_text_in(&text), name, err);
    td_buffer_free(&text);
    return status;
}

static void append_scalar(td_buffer *out, json_t *value)
{
    const char *text = json_string_value(value);
    size_t length = json_string_length(value);
    if (length && !text[0] && is_python_number((td_text){text + 1, length - 1}))
        td_buffer_puts(out, text + 1);
    else if (json_is_real(value))
        td_json_append_float(out, json_real_value(value));
    else
        td_json_append(out, json_incref(value));
}

static void begin_line(td_buffer *out, const char *after, unsigned depth)
{
    td_buffer_printf(out, "%s\n%*s", after, 2 * (int)td_min(depth, DEEPEST_INDENT), "");
}

static void append_value(td_buffer *out, json_t *value, unsigned depth)
{
    if (json_array_size(value)) {
        for (size_t i = 0; i < json_array_size(value); i++) {
            begin_line(out, i ? "," : "[", depth + 1);
            append_value(out, json_array_get(value, i), depth + 1);
        }
    } else if (json_object_size(value)) {
        void *first = json_object_iter(value);
        for (void *at = first; at; at = json_object_iter_next(value, at)) {
            begin_line(out, at == first ? "{" : ",", depth + 1);
            td_json_append(out, td_json_string(json_object_iter_key(at)));
            td_buffer_puts(out, ": ");
            append_value(out, json_object_iter_value(at), depth + 1);
        }
    } else {
        append_scalar(out, value);
        return;
    }
    begin_line(out, "", depth);
    td_buffer_puts(out, json_is_array(value) ? "]" : "}");
}

void td_side_json_append(td_buffer *out, json_t *root)
{
    append_value(out, root, 0);
    td_buffer_puts(out, "\n");
}
