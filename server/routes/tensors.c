/* The routes that describe tensors. */
#include "core/json/json.h"
#include "core/quant/decoded.h"
#include "server/http/response.h"
#include "server/routes/describe.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

static json_t *describe_weight(const td_weight *weight)
{
    const td_tensor *tensor = &weight->tensor;
    json_t *companions = json_array();
    for (size_t i = 0; i < weight->companion_count; i++)
        companions = td_json_push(companions, td_json_text(td_tensor_name(weight->companions[i])));
    json_t *info = td_json_with(json_object(), "scheme", json_string(weight->scheme));
    info = td_json_with(
        info, "bits",
        json_integer((json_int_t)(weight->layout.codes.bits / weight->layout.codes.row_span)));
    info = td_json_with(info, "name", td_json_text(td_tensor_name(tensor)));
    info = td_json_with(info, "shape", td_json_shape(tensor->shape, tensor->ndim));
    info =
        td_json_with(info, "stored", td_json_text(td_tensor_name(weight->tensors[TD_PLANE_CODES])));
    return td_json_with(info, "companions", companions);
}

/* The stored tensor's info, with what it takes to decode a quantized weight or why that fails. */
static td_status describe(json_t **info, const td_model *model, const td_tensor *named,
                          const td_tensor *stored, td_error *err)
{
    const td_weight *weight;
    TD_TRY(td_weight_of(&weight, model, stored, err));
    td_status status = weight ? td_weight_check(weight, model, err) : TD_OK;
    if (status != TD_OK && status != TD_NEEDS_SCALES)
        return status;

    *info = td_describe_tensor(model, named);
    if (!weight)
        return TD_OK;
    if (td_tensor_order(named, stored) != 0)
        *info = td_json_with(*info, "offset", json_null());
    *info = td_json_with(*info, "convertible", json_boolean(status == TD_OK));
    *info = td_json_with(*info, "quantization",
                         status == TD_OK
                             ? describe_weight(weight)
                             : json_pack("{snso}", "scheme", "why", td_json_string(err->message)));
    return TD_OK;
}

td_status td_route_tensors(td_request *request, td_error *err)
{
    const td_model *model = request->model;
    td_listing listing;
    TD_TRY(td_listing_read_params(&listing, request, err));
    td_listing_begin(&listing, "tensors");
    td_status status = TD_OK;
    for (size_t i = 0; i < model->tensor_count && status == TD_OK; i++) {
        const td_tensor *tensor = &model->tensors[i];
        json_t *info = NULL;
        if (!td_listing_admits(&listing, td_tensor_name(tensor)))
            continue;
        status = describe(&info, model, tensor, tensor, err);
        td_json_append(&listing.text, info);
    }
    td_listing_end(&listing);
    if (status == TD_OK)
        return td_respond_json_text(request, &listing.text, err);
    td_buffer_free(&listing.text);
    return status;
}

td_status td_route_tensor_info(td_request *request, td_error *err)
{
    const td_tensor *stored;
    td_tensor named;
    json_t *info;
    TD_TRY(td_find_named(&named, &stored, request->model, request->name, err));
    if (td_check_expectations(request, &named, err) != TD_OK)
        return td_error_context(err, "tensor '%.*s'", TD_SHOW(request->name));
    TD_TRY(describe(&info, request->model, &named, stored, err));
    return td_respond_json(request, info, err);
}
