#include "core/model/side_json.h"

#include "core/base/util.h"
#include "core/json/json.h"
#include "core/json/parse.h"

enum { MAX_FILE_BYTES = 16 << 20, MAX_INDENT_LEVELS = 8 };

/* The memory for a tree. Settings for each of many modules take about 10 times their text. */
enum { BASE_BUDGET = 16 << 20, BUDGET_PER_BYTE = 12, MAX_BUDGET = 128 << 20 };

td_status td_side_file_read(td_buffer *text, const td_file *file, td_error *err)
{
    if (!file->stamp.size)
        return TD_OK;
    if (file->stamp.size > MAX_FILE_BYTES)
        return td_fail(err, TD_INVALID_MODEL, "%s is larger than %d bytes", file->name,
                       MAX_FILE_BYTES);
    if (!td_buffer_extend(text, file->stamp.size))
        return td_fail_memory(err);
    return td_file_read_start(text->data, file, text->length, err);
}

td_status td_side_text_read(td_buffer *text, const td_model *model, const char *name, td_error *err)
{
    const td_file *file = td_model_file(model, td_text_of(name));
    return file ? td_side_file_read(text, file, err) : TD_OK;
}

static size_t budget_for(size_t length)
{
    return td_min(BASE_BUDGET + BUDGET_PER_BYTE * length, MAX_BUDGET);
}

td_status td_side_json_parse(json_t **root, td_text text, const char *what, td_error *err)
{
    const size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | TD_JSON_PYTHON_NUMBERS;
    size_t budget = budget_for(text.length);
    td_json_error error;
    TD_TRY(td_json_parse(root, &error, text, flags, budget, err));
    if (*root)
        return TD_OK;
    if (error.failure == TD_JSON_TOO_LARGE)
        return td_fail(err, TD_INVALID_MODEL,
                       "%s has too many values: reading it would pass the limit of %zu bytes of "
                       "memory; move its large lists to another file",
                       what, budget);
    return td_fail(err, TD_INVALID_MODEL, "%s is not valid JSON (line %zu)", what, error.line);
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

uint64_t td_side_text_memory(size_t length)
{
    return td_json_parse_max_memory(length, budget_for(length));
}

uint64_t td_side_json_memory(const td_model *model)
{
    uint64_t bytes = 0;
    for (size_t i = model->weight_count; i < model->member_count; i++) {
        const td_file *file = &model->members[i].file;
        size_t size = file->stamp.size;
        if (size <= MAX_FILE_BYTES &&
            td_matches_any(file->name, "config.json adapter_config.json params.json *quant*.json"))
            bytes += size + td_side_text_memory(size);
    }
    return bytes;
}

static void append_scalar(td_buffer *out, json_t *value)
{
    const char *number = td_json_python_number(value);
    if (number)
        td_buffer_puts(out, number);
    else if (json_is_real(value))
        td_json_append_float(out, json_real_value(value));
    else
        td_json_append(out, json_incref(value));
}

static void begin_line(td_buffer *out, const char *after, unsigned depth)
{
    td_buffer_printf(out, "%s\n%*s", after, 2 * (int)td_min(depth, MAX_INDENT_LEVELS), "");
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
