/* The routes that describe models. */
#include "core/base/nearest.h"
#include "server/http/response.h"
#include "server/routes/describe.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

td_status td_route_models(td_request *request, td_error *err)
{
    td_listing listing;
    TD_TRY(td_listing_read_params(&listing, request, err));
    td_text kind = td_request_param(request, "kind");
    td_status status = td_describe_catalog(&listing, request->snapshot,
                                           kind.length ? kind.data : NULL, request, err);
    return td_respond_json_if(status, request, &listing.text, err);
}

td_status td_route_model(td_request *request, td_error *err)
{
    const td_model *model = request->model;
    TD_TRY(
        td_context_admit(&request->context, false, model->member_count * TD_JSON_ITEM_BYTES, err));
    return td_respond_json(request, td_describe_model(request->snapshot, model), err);
}

static td_status fail_no_key(td_request *request, const td_tensor_set *set, td_text key,
                             td_error *err)
{
    const td_meta *all;
    TD_TRY(td_set_metadata(&all, &request->context, set, (td_text){0}, err));
    td_nearest nearest = {.wanted = key, .max_count = TD_MAX_NEAREST};
    for (void *at = json_object_iter(all->values); at; at = json_object_iter_next(all->values, at))
        td_nearest_offer(&nearest, td_text_of(json_object_iter_key(at)));
    return td_fail(err, TD_KEY_NOT_FOUND, "its metadata has no key '%.*s'%s", TD_SHOW(key),
                   td_nearest_hint(&nearest));
}

td_status td_route_metadata(td_request *request, td_error *err)
{
    td_text key = td_request_param(request, "key");
    const td_tensor_set *set;
    const td_meta *meta;
    TD_TRY(td_request_set(&set, request, false, err));
    TD_TRY(td_set_metadata(&meta, &request->context, set, key, err));
    const char *value = key.data ? td_meta_find(meta, key.data) : NULL;
    if (key.data && !value)
        return fail_no_key(request, set, key, err);
    TD_TRY(td_context_admit(&request->context, false, td_meta_memory(meta), err));

    td_buffer text = {0};
    if (value) {
        td_buffer_puts(&text, value);
    } else {
        td_buffer_puts(&text, "{\"common\":");
        td_meta_append_common(&text, meta);
        td_buffer_puts(&text, ",\"raw\":");
        td_meta_append_raw(&text, meta);
        td_buffer_puts(&text, "}");
    }
    return td_respond_json_if(TD_OK, request, &text, err);
}

static td_status judge(td_fit *fit, td_request *request, td_error *err)
{
    td_text name = td_request_param(request, "base"), family = td_request_param(request, "family");
    if (!name.length == !family.length)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "give either base=, a model's id, or family=, such as family=sdxl");
    if (family.length)
        return td_fit_family(fit, request->model, family.data, err);
    td_model *base;
    TD_TRY(td_find_other_model(&base, request, "base", err));
    TD_TRY(td_context_admit(&request->context, false, td_fit_memory(base), err));
    return td_fit_base(fit, request->model, base, err);
}

td_status td_route_compatible(td_request *request, td_error *err)
{
    td_fit fit = {0};
    td_status status = judge(&fit, request, err);
    if (status == TD_OK)
        status = td_respond_json(request, td_describe_fit(&fit), err);
    td_buffer_free(&fit.why);
    return status;
}
