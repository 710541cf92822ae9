#include "core/json/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

json_t *td_json_text(td_text text)
{
    if (td_is_utf8(text))
        return json_stringn_nocheck(text.data, text.length);
    td_buffer repaired = {0};
    td_append_utf8(&repaired, text);
    json_t *value = repaired.failed ? NULL : json_stringn(repaired.data, repaired.length);
    td_buffer_free(&repaired);
    return value;
}

json_t *td_json_string(const char *string)
{
    return string ? td_json_text(td_text_of(string)) : json_null();
}

json_t *td_json_with(json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

json_t *td_json_push(json_t *list, json_t *value)
{
    if (json_array_append_new(list, value) == 0)
        return list;
    json_decref(list);
    return NULL;
}

json_t *td_json_shape(const uint64_t *shape, size_t ndim)
{
    json_t *list = json_array();
    for (size_t axis = 0; axis < ndim; axis++)
        list = td_json_push(list, json_integer((json_int_t)shape[axis]));
    return list;
}

static int append_piece(const char *bytes, size_t length, void *out)
{
    td_buffer_append(out, bytes, length);
    return 0;
}

void td_json_append(td_buffer *out, json_t *value)
{
    if (!value || json_dump_callback(value, append_piece, out, JSON_COMPACT | JSON_ENCODE_ANY) != 0)
        out->failed = true;
    json_decref(value);
}

void td_json_append_float(td_buffer *out, double value)
{
    if (!isfinite(value)) {
        td_buffer_puts(out, isnan(value) ? "\"nan\"" : value > 0 ? "\"inf\"" : "\"-inf\"");
        return;
    }
    char digits[32];
    snprintf(digits, sizeof digits, "%.15g", value);
    if (strtod(digits, NULL) != value)
        snprintf(digits, sizeof digits, "%.17g", value);
    td_buffer_puts(out, digits);
    if (!strpbrk(digits, ".e")) /* or readers would see an integer, and lose a -0 */
        td_buffer_puts(out, ".0");
}
