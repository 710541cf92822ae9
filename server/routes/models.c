/* The routes that describe models. */
#include "core/base/nearest.h"
#include "core/formats/meta.h"
#include "server/http/response.h"
#include "server/routes/describe.h"
#include "server/routes/routes.h"

td_status td_route_models(td_request *request, td_error *err)
{
    td_listing listing;
    TD_TRY(td_listing_read_params(&listing, request, err));
    td_text kind = td_request_param(request, "kind");
    td_describe_catalog(&listing, request->snapshot, kind.length ? kind.data : NULL);
    return td_respond_json_text(request, &listing.text, err);
}

td_status td_route_model(td_request *request, td_error *err)
{
    return td_respond_json(request, td_describe_model(request->snapshot, request->model), err);
}

static td_status fail_no_key(const td_model *model, td_text key, td_error *err)
{
    td_meta all = {0};
    td_nearest nearest = {.wanted = key, .most = TD_MAX_NEAREST};
    td_status status = td_model_read_meta(&all, model, err);
    for (void *at = json_object_iter(all.values); at; at = json_object_iter_next(all.values, at))
        td_nearest_offer(&nearest, td_text_of(json_object_iter_key(at)));
    if (status == TD_OK)
        status = td_fail(err, TD_KEY_NOT_FOUND, "its metadata has no key '%.*s'%s", TD_SHOW(key),
                         td_nearest_hint(&nearest));
    td_meta_free(&all);
    return status;
}

static td_status reply_metadata(td_request *request, const td_meta *meta, td_error *err)
{
    td_buffer text = {0};
    if (meta->only_key.data) {
        const char *value = td_meta_find(meta, meta->only_key.data);
        if (!value)
            return fail_no_key(request->model, meta->only_key, err);
        td_buffer_puts(&text, value);
    } else {
        td_buffer_puts(&text, "{\"common\":");
        td_meta_append_common(&text, meta);
        td_buffer_puts(&text, ",\"raw\":");
        td_meta_append_raw(&text, meta);
        td_buffer_puts(&text, "}");
    }
    return td_respond_json_text(request, &text, err);
}

td_status td_route_metadata(td_request *request, td_error *err)
{
    td_meta meta = {.only_key = td_request_param(request, "key")};
    td_status status = td_model_read_meta(&meta, request->model, err);
    if (status == TD_OK)
        status = reply_metadata(request, &meta, err);
    td_meta_free(&meta);
    return status;
}
