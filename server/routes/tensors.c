/* The routes that describe tensors. */
#include <inttypes.h>

#include "core/json/json.h"
#include "server/http/response.h"
#include "server/routes/listing.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

static json_t *number(uint64_t value)
{
    return json_integer((json_int_t)value);
}

static json_t *shape_2d(const td_tensor *tensor)
{
    size_t leading = tensor->ndim > 1 ? tensor->ndim - 1u : tensor->ndim;
    uint64_t shape[] = {td_shape_elements(tensor->shape, leading),
                        tensor->ndim > 1 ? tensor->shape[leading] : 1};
    return td_json_shape(shape, 2);
}

static json_t *describe_tensor(const td_entry *entry, const td_tensor *named, bool is_convertible)
{
    bool has_offset = td_tensor_is_extent(named) && named->offset != TD_NO_OFFSET;
    json_t *info = td_json_with(json_object(), "name", td_json_text(td_tensor_name(named)));
    info = td_json_with(info, "dtype", json_string(td_tensor_dtype_name(named)));
    info = td_json_with(info, "shape", td_json_shape(named->shape, named->ndim));
    info = td_json_with(info, "shape_2d", shape_2d(named));
    info = td_json_with(info, "elements", number(td_tensor_elements(named)));
    info = td_json_with(info, "bytes", number(named->bytes));
    info = td_json_with(info, "file", td_json_string(td_model_file_of(entry->model, named)->name));
    info = td_json_with(info, "offset", has_offset ? number(named->offset) : json_null());
    info = td_json_with(info, "in_place", json_boolean(!(named->flags & TD_TENSOR_STAGED)));
    info = td_json_with(info, "convertible", json_boolean(is_convertible));

    const td_dtype_info *type = &td_dtypes[named->dtype];
    if (type->type_class == TD_CLASS_BLOCK)
        info = td_json_with(info, "block",
                            json_pack("{sisi}", "elements", (int)type->block_elements, "bytes",
                                      (int)type->block_bytes));
    if (named->flags & TD_TENSOR_HAS_PARAM_ID)
        info = td_json_with(info, "param_id", json_sprintf("%" PRIu64, named->extra->param_id));
    return info;
}

static json_t *describe_weight(const td_entry *entry)
{
    const td_weight *weight = entry->weight;
    const td_plane *codes = &weight->layout.codes;
    json_t *companions = json_array();
    for (size_t i = 0; i < weight->companion_count; i++)
        companions = td_json_push(companions, td_json_text(td_tensor_name(weight->companions[i])));
    json_t *info = td_json_with(json_object(), "scheme", json_string(weight->scheme));
    info = td_json_with(info, "bits", number(codes->bits / codes->row_span));
    info = td_json_with(info, "name", td_json_text(entry->name));
    info = td_json_with(info, "shape", td_json_shape(entry->shape, entry->ndim));
    info = td_json_with(info, "stored", td_json_text(td_tensor_name(entry->stored)));
    return td_json_with(info, "companions", companions);
}

/* Appends the tensor's info, with how a quantized weight is decoded or why it cannot be. */
static td_status append_info(td_buffer *text, td_request *request, td_text name, td_error *err)
{
    td_entry entry;
    TD_TRY(td_find_entry(&entry, request, name, true, err));
    td_tensor named = td_tensor_as_named(&entry, name);
    if (td_check_expectations(&request->params, &named, err) != TD_OK)
        return td_error_context(err, "tensor '%.*s'", TD_SHOW(name));
    td_status status = td_entry_check(&entry, err);
    if (status != TD_OK && status != TD_NEEDS_SCALES)
        return status;

    bool has_values = named.flags & TD_TENSOR_PACKED || td_can_convert(entry.dtype, TD_TO_F32);
    json_t *info = describe_tensor(&entry, &named, status == TD_OK && has_values);
    if (entry.weight && (!entry.is_derived || status != TD_OK))
        info = td_json_with(
            info, "quantization",
            status == TD_OK ? describe_weight(&entry)
                            : json_pack("{snso}", "scheme", "why", td_json_string(err->message)));
    td_json_append(text, info);
    return TD_OK;
}

static td_status list_tensors(td_listing *listing, td_request *request, td_error *err)
{
    const td_tensor_set *set;
    TD_TRY(td_request_set(&set, request, false, err));
    td_listing_begin(listing, "tensors");
    for (size_t i = 0; i < set->count; i++) {
        td_text name = td_set_at(set, i).name;
        if (!td_listing_includes(listing, name))
            continue;
        TD_TRY(append_info(&listing->text, request, name, err));
        TD_TRY(td_request_admit_text(request, &listing->text, err));
    }
    td_listing_end(listing);
    return TD_OK;
}

td_status td_route_tensors(td_request *request, td_error *err)
{
    td_listing listing;
    TD_TRY(td_listing_read_params(&listing, request, err));
    return td_respond_json_if(list_tensors(&listing, request, err), request, &listing.text, err);
}

td_status td_route_tensor_info(td_request *request, td_error *err)
{
    td_buffer text = {0};
    return td_respond_json_if(append_info(&text, request, request->name, err), request, &text, err);
}
