/* The routes about the daemon itself. */
#include "core/formats/plugins.h"
#include "core/json/json.h"
#include "core/pool/describe.h"
#include "server/http/response.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

td_status td_route_health(td_request *request, td_error *err)
{
    return td_respond_json(request, json_pack("{ss}", "status", "ok"), err);
}

td_status td_route_ready(td_request *request, td_error *err)
{
    if (request->service->draining)
        return td_fail(err, TD_NOT_READY, "tensord is shutting down");
    TD_TRY(td_catalog_snapshot(&request->snapshot, request->service->catalog, 0, err));
    return td_route_health(request, err);
}

td_status td_route_rescan(td_request *request, td_error *err)
{
    TD_TRY(td_catalog_rescan(request->service->catalog, err));
    TD_TRY(td_catalog_snapshot(&request->snapshot, request->service->catalog, 0, err));
    return td_respond_json(request,
                           json_pack("{sIsI}", "models", (json_int_t)request->snapshot->model_count,
                                     "broken", (json_int_t)request->snapshot->broken_count),
                           err);
}

static json_t *describe_plugins(void)
{
    json_t *list = json_array();
    td_plugin_state plugin;
    for (size_t i = 0; td_plugins_state(&plugin, i); i++)
        list =
            td_json_push(list, json_pack("{so so sb so}", "format", td_json_string(plugin.format),
                                         "manifest", td_json_string(plugin.manifest), "loaded",
                                         plugin.loaded, "error", td_json_string(plugin.error)));
    return list;
}

td_status td_route_info(td_request *request, td_error *err)
{
    const td_service *service = request->service;
    td_staging_usage staging = td_staging_usage_of(service->engine.staging);
    // clang-format off
    json_t *info = json_pack("{ss ss ss ss so so s{sIsI}}",
        "name", "tensord",
        "version", TD_VERSION,
        "isa", td_isa_names[td_pool_kernels(service->engine.pool)->isa],
        "compute_dtype", td_dtypes[td_compute_dtype(service, NULL)].name,
        "devices", td_pool_describe(service->engine.pool),
        "plugins", describe_plugins(),
        "staging", "bytes", (json_int_t)staging.bytes, "capacity", (json_int_t)staging.capacity);
    // clang-format on
    return td_respond_json(request, info, err);
}
