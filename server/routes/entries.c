#include "server/routes/entries.h"

#include <math.h>

#include "core/json/json.h"
#include "server/http/response.h"

void td_begin_entry(td_buffer *text, const td_tensor *tensor)
{
    bool first = text->length && text->data[text->length - 1] == '[';
    td_buffer_puts(text, first ? "\n{\"name\":" : ",\n{\"name\":");
    td_json_append(text, td_json_text(td_tensor_name(tensor)));
}

void td_append_figure(td_buffer *text, const char *key, double figure)
{
    td_buffer_printf(text, ",\"%s\":", key);
    if (isnan(figure))
        td_buffer_puts(text, "null");
    else
        td_json_append_float(text, figure);
}

void td_append_error(td_buffer *text, const td_error *error)
{
    td_buffer_puts(text, ",\"error\":");
    td_json_append(text, td_error_json(error->code, error->message));
}
