#include "server/routes/routes.h"

#define PARAMS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define PAGING "match", "limit", "after"
#define SELECTION "slice", "rows", "shard", "axis"
#define EXPECTATIONS "expect_shape", "expect_elements", "expect_dtype"

const td_route td_routes[] = {
    {"GET", "/models", td_route_models, PARAMS(PAGING, "kind"), TD_ROUTE_CATALOG},
    {"GET", "/models/{id}", td_route_model, PARAMS("revision"), TD_ROUTE_BROKEN_OK},
    {"GET", "/models/{id}/metadata", td_route_metadata, PARAMS("key", "revision"), 0},
    {"GET", "/models/{id}/tensors", td_route_tensors, PARAMS(PAGING, "revision"), 0},
    {"GET", "/models/{id}/tensors/{name}", td_route_tensor_bytes,
     PARAMS(SELECTION, "dtype", "format", "range", "device", EXPECTATIONS, "revision"),
     TD_ROUTE_CHECKS_FILES},
    {"GET", "/models/{id}/info/{name}", td_route_tensor_info, PARAMS(EXPECTATIONS, "revision"), 0},
    {"GET", "/models/{id}/export", td_route_export,
     PARAMS("format", "dtype", "match", "shard", "plan", "split", "range", "device", "revision"),
     0},
    {"POST", "/models/{id}/batch", td_route_batch, PARAMS("format", "range", "device", "revision"),
     0},
    {"GET", "/models/{id}/files/{path}", td_route_file, PARAMS("range", "revision"),
     TD_ROUTE_CHECKS_FILES},
    {"GET", "/models/{id}/compatible", td_route_compatible, PARAMS("base", "family", "revision"),
     0},
    {"GET", "/models/{id}/stats", td_route_model_stats, PARAMS("match", "revision"), 0},
    {"GET", "/models/{id}/stats/{name}", td_route_tensor_stats, PARAMS(SELECTION, "revision"), 0},
    {"GET", "/models/{id}/diff", td_route_diff, PARAMS("against", "match", "revision"), 0},
    /* It takes expand= too, which is not listed because clients repeat it. */
    {"GET", "/hf/api/models/{path}", td_route_hub_api, PARAMS("recursive", "blobs"),
     TD_ROUTE_HUB | TD_ROUTE_CATALOG},
    {"POST", "/hf/api/models/{path}", td_route_hub_api, NULL, TD_ROUTE_HUB | TD_ROUTE_CATALOG},
    {"GET", "/hf/{path}", td_route_hub_file, NULL, TD_ROUTE_HUB | TD_ROUTE_CATALOG},
    {"GET", "/healthz", td_route_health, NULL, TD_ROUTE_PUBLIC},
    {"GET", "/readyz", td_route_ready, NULL, TD_ROUTE_PUBLIC},
    {"GET", "/metrics", td_route_metrics, NULL, 0},
    {"GET", "/info", td_route_info, NULL, 0},
    {"POST", "/rescan", td_route_rescan, NULL, 0},
    {"GET", "/openapi.json", td_route_openapi, NULL, 0},
    {"GET", "/", td_route_home, NULL, TD_ROUTE_PUBLIC},
    {"GET", "/web/{path}", td_route_web_file, NULL, TD_ROUTE_PUBLIC},
    {0},
};
