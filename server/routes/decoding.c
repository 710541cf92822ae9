/* The route that says how each tensor's values follow from stored bytes. */
#include "core/array/planes.h"
#include "core/json/json.h"
#include "kernels/quant/check.h"
#include "server/http/response.h"
#include "server/routes/listing.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

static json_t *number(uint64_t value)
{
    return json_integer((json_int_t)value);
}

static json_t *span(uint64_t value)
{
    return value == TD_WHOLE ? json_null() : number(value);
}

static json_t *describe_plane(const td_plane *plane, const td_tensor *tensor)
{
    json_t *json = td_json_with(json_object(), "tensor", td_json_text(td_tensor_name(tensor)));
    json = td_json_with(json, "bytes", number(tensor->bytes));
    json = td_json_with(json, "line_bytes", number(plane->line_bytes));
    json = td_json_with(json, "row_span", span(plane->row_span));
    json = td_json_with(json, "column_span", span(plane->column_span));
    json = td_json_with(json, "dtype",
                        td_json_string(plane->dtype ? td_dtypes[plane->dtype].name : NULL));
    json = td_json_with(json, "bits", number(plane->bits));
    json = td_json_with(json, "packing", json_string(td_packing_names[plane->packing]));
    json = td_json_with(json, "transposed", json_boolean(plane->transposed));
    return td_json_with(json, "words_transposed", json_boolean(plane->words_transposed));
}

static void append_layout(td_buffer *text, const td_quant_layout *layout, const td_weight *weight)
{
    td_buffer_printf(text,
                     "{\"rows\":%" PRIu64 ",\"columns\":%" PRIu64 ",\"matrix_rows\":%" PRIu64
                     ",\"scales_divide\":%s,\"last_step\":\"%s\",\"zero_offset\":",
                     layout->rows, layout->columns, layout->matrix_rows,
                     layout->scales_divide ? "true" : "false",
                     td_last_step_names[layout->last_step]);
    td_json_append_float(text, layout->zero_offset);
    td_buffer_puts(text, ",\"constant\":");
    td_json_append_float(text, layout->constant);

    json_t *planes = json_object();
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++)
        if (td_plane_exists(&layout->planes[id]))
            planes = td_json_with(planes, td_plane_names[id],
                                  describe_plane(&layout->planes[id], weight->tensors[id]));
    td_buffer_puts(text, ",\"planes\":");
    td_json_append(text, planes);
    td_buffer_puts(text, "}");
}

static td_status append_decoding(td_buffer *text, const td_entry *entry, td_error *err)
{
    td_decoding decoding;
    td_quant_layout layout;
    TD_TRY(td_entry_decoding(&decoding, &layout, entry, err));
    td_buffer_puts(text, "{\"name\":");
    td_json_append(text, td_json_text(entry->name));
    td_buffer_puts(text, ",\"shape\":");
    td_json_append(text, td_json_shape(entry->shape, entry->ndim));
    td_buffer_printf(text, ",\"converter\":%d,\"dtype\":", TD_CONVERTER_VERSION);
    td_json_append(text,
                   td_json_string(decoding == TD_BY_DTYPE ? td_dtypes[entry->dtype].name : NULL));
    td_buffer_puts(text, ",\"layout\":");
    if (decoding == TD_BY_LAYOUT)
        append_layout(text, &layout, entry->weight);
    else
        td_buffer_puts(text, "null");
    td_buffer_puts(text, "}");
    return TD_OK;
}

static td_status list_decodings(td_listing *listing, td_request *request, td_error *err)
{
    const td_tensor_set *set;
    TD_TRY(td_request_set(&set, request, true, err));
    td_listing_begin(listing, "tensors");
    for (size_t i = 0; i < set->count; i++) {
        td_entry entry = td_set_at(set, i);
        if (!td_listing_includes(listing, entry.name))
            continue;
        TD_TRY(append_decoding(&listing->text, &entry, err));
        TD_TRY(td_request_admit_text(request, &listing->text, err));
    }
    td_listing_end(listing);
    return TD_OK;
}

td_status td_route_decoding(td_request *request, td_error *err)
{
    td_listing listing;
    TD_TRY(td_listing_read_params(&listing, request, err));
    return td_respond_json_if(list_decodings(&listing, request, err), request, &listing.text, err);
}
