/* The route that sends a model as one file. */
#include "core/export/export.h"
#include "server/http/send.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

static td_status read_export(td_export *export, td_request *request, td_error *err)
{
    const char **splits = td_arena_alloc(&request->arena, request->param_count * sizeof(char *));
    if (!splits)
        return td_fail_memory(err);
    td_export_params params = {.format = td_request_param(request, "format"),
                               .dtype = td_request_param(request, "dtype"),
                               .match = td_request_param(request, "match"),
                               .shard = td_request_param(request, "shard"),
                               .plan = td_request_param(request, "plan"),
                               .splits = splits,
                               .compute_dtype = td_compute_dtype(request->service, request->model)};
    for (size_t i = 0; i < request->param_count; i++)
        if (td_text_is(request->params[i].key, "split"))
            splits[params.split_count++] = request->params[i].value.data;
    TD_TRY(td_read_device(&params.device, request, err));
    return td_export_parse(export, &params, &request->arena, err);
}

static td_status plan_export(td_view *view, td_hash *identity, const char **content_type,
                             td_request *request, td_error *err)
{
    (void)content_type;
    td_export export;
    TD_TRY(read_export(&export, request, err));
    TD_TRY(td_export_plan(view, request->model, &export, err));
    td_view_hash(identity, view);
    return TD_OK;
}

td_status td_route_export(td_request *request, td_error *err)
{
    return td_send_view(request, plan_export, err);
}
