/* The routes about the daemon itself. */
#include "core/formats/plugins.h"
#include "core/json/json.h"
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

static json_t *describe_cpu(const td_pool *pool)
{
    return json_pack("{ss ss si}", "device", td_device_names[TD_DEVICE_CPU], "isa",
                     td_isa_names[td_pool_kernels(pool)->isa], "workers",
                     (int)td_pool_workers(pool));
}

static json_t *describe_gpu(td_accelerator_usage gpu)
{
    // clang-format off
    return json_pack("{ss si so sb s{sIsI} sI sI sI}",
        "device", td_device_names[TD_DEVICE_CUDA],
        "ordinal", gpu.ordinal,
        "name", td_json_string(gpu.name),
        "lost", gpu.lost,
        "memory", "bytes", (json_int_t)gpu.bytes, "capacity", (json_int_t)gpu.capacity,
        "conversions", (json_int_t)gpu.conversions,
        "fallbacks", (json_int_t)gpu.fallbacks,
        "errors", (json_int_t)gpu.errors);
    // clang-format on
}

static json_t *describe_devices(const td_pool *pool, bool shows_use)
{
    td_accelerator *gpu = td_pool_accelerator(pool);
    if (!gpu)
        return json_pack("[o]", describe_cpu(pool));
    td_accelerator_usage usage = gpu->usage(gpu);
    if (!shows_use)
        usage.bytes = usage.conversions = usage.fallbacks = usage.errors = 0;
    return json_pack("[oo]", describe_cpu(pool), describe_gpu(usage));
}

static json_t *describe_plugins(bool shows_use)
{
    json_t *list = json_array();
    td_plugin_state plugin;
    for (size_t i = 0; td_plugins_state(&plugin, i); i++)
        list = td_json_push(
            list, json_pack("{so so sb so}", "format", td_json_string(plugin.format), "manifest",
                            td_json_string(plugin.manifest), "loaded", shows_use && plugin.loaded,
                            "error", td_json_string(shows_use ? plugin.error : NULL)));
    return list;
}

td_status td_route_info(td_request *request, td_error *err)
{
    const td_service *service = request->service;
    /* What is in use would tell of other models. Even a plugin is loaded only for a file. */
    bool shows_use = !td_token_is_scoped(request->token);
    // clang-format off
    json_t *info = json_pack("{ss ss ss ss so so s{sIsI}}",
        "name", "tensord",
        "version", TD_VERSION,
        "isa", td_isa_names[td_pool_kernels(service->engine.pool)->isa],
        "compute_dtype", td_dtypes[td_compute_dtype(service, NULL)].name,
        "devices", describe_devices(service->engine.pool, shows_use),
        "plugins", describe_plugins(shows_use),
        "staging", "bytes", (json_int_t)(shows_use ? td_cache_bytes(service->engine.staging) : 0),
                   "capacity", (json_int_t)service->config->staging_cache);
    // clang-format on
    return td_respond_json(request, info, err);
}
