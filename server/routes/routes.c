#include "server/routes/routes.h"

#define PARAMS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define PAGING "match", "limit", "after"
#define SELECTION "slice", "rows", "shard", "axis"
#define FORM "strip_prefix", "names", LORAS
#define LORAS "lora", "lora_scale", "lora_revision"
#define EXPECTATIONS "expect_shape", "expect_elements", "expect_dtype"
#define EXPORT \
    FORM, "format", "dtype", "match", "shard", "plan", "split", "range", "device", "revision"
#define HUB .flags = TD_ROUTE_CATALOG | TD_ROUTE_ANY_PARAMS, .describe_error = td_hub_describe_error
#define S3                     \
    .flags = TD_ROUTE_CATALOG, \
    .ignores = "X-Amz-* x-amz-* AWSAccessKeyId Signature Expires x-id response-*"

const td_route td_routes[] = {
    {"GET", "/models", td_route_models, PARAMS(PAGING, "kind"), .flags = TD_ROUTE_CATALOG},
    {"GET", "/models/{id}", td_route_model, PARAMS("revision"), .flags = TD_ROUTE_BROKEN_OK},
    {"GET", "/models/{id}/metadata", td_route_metadata, .params = PARAMS("key", "revision")},
    {"GET", "/models/{id}/tensors", td_route_tensors, PARAMS(FORM, PAGING, "revision"),
     .repeats = PARAMS(LORAS)},
    {"GET", "/models/{id}/tensors/{name}", td_route_tensor_bytes,
     PARAMS(FORM, "plane", SELECTION, "dtype", "format", "range", "device", EXPECTATIONS,
            "revision"),
     .flags = TD_ROUTE_CHECKS_FILES, .repeats = PARAMS(LORAS)},
    {"GET", "/models/{id}/info/{name}", td_route_tensor_info,
     PARAMS(FORM, EXPECTATIONS, "revision"), .repeats = PARAMS(LORAS)},
    {"GET", "/models/{id}/decoding", td_route_decoding, PARAMS(FORM, PAGING, "revision"),
     .repeats = PARAMS(LORAS)},
    {"GET", "/models/{id}/export", td_route_export, PARAMS(EXPORT),
     .repeats = PARAMS("split", LORAS)},
    {"POST", "/models/{id}/download/{name}", td_route_export, PARAMS(EXPORT),
     .repeats = PARAMS("split", LORAS)},
    {"POST", "/models/{id}/batch", td_route_batch,
     PARAMS(FORM, "format", "range", "device", "revision"), .repeats = PARAMS(LORAS)},
    {"GET", "/models/{id}/files/{path}", td_route_file, PARAMS("range", "revision"),
     .flags = TD_ROUTE_CHECKS_FILES},
    {"GET", "/models/{id}/compatible", td_route_compatible,
     .params = PARAMS("base", "family", "revision")},
    {"GET", "/models/{id}/pretrained", td_route_pretrained, PARAMS(FORM, "dtype", "revision"),
     .repeats = PARAMS(LORAS)},
    {"GET", "/models/{id}/stats", td_route_model_stats, PARAMS(FORM, "match", "revision"),
     .repeats = PARAMS(LORAS)},
    {"GET", "/models/{id}/stats/{name}", td_route_tensor_stats, PARAMS(FORM, SELECTION, "revision"),
     .repeats = PARAMS(LORAS)},
    {"GET", "/models/{id}/diff", td_route_diff, PARAMS(FORM, "against", "match", "revision"),
     .repeats = PARAMS(LORAS)},
    {"GET", "/models/{id}/check", td_route_check, PARAMS("revision"), .flags = TD_ROUTE_BROKEN_OK},
    {"GET", "/hf/api/whoami-v2", td_route_hub_whoami, NULL, .flags = TD_ROUTE_ANY_PARAMS,
     .describe_error = td_hub_describe_error},
    {"GET", "/hf/api/models", td_route_hub_repos, PARAMS("search", "author", "limit", "cursor"),
     HUB},
    {"GET", "/hf/api/models/{path}", td_route_hub_api, PARAMS("recursive", "blobs"), HUB,
     .repeats = PARAMS("expand")},
    {"POST", "/hf/api/models/{path}", td_route_hub_api, NULL, HUB},
    {"GET", "/hf/{path}", td_route_hub_file, NULL, HUB},
    {"GET", "/repos", td_route_s3_bucket,
     PARAMS("list-type", "prefix", "delimiter", "max-keys", "marker", "start-after",
            "continuation-token", "encoding-type", "fetch-owner", "location"),
     S3},
    {"GET", "/repos/{path}", td_route_s3_object, NULL, S3},
    {"GET", "/healthz", td_route_health, NULL, .flags = TD_ROUTE_PUBLIC},
    {"GET", "/readyz", td_route_ready, NULL, .flags = TD_ROUTE_PUBLIC},
    {"GET", "/metrics", td_route_metrics, NULL, .flags = TD_ROUTE_ALL_MODELS},
    {"GET", "/info", td_route_info, .params = NULL},
    {"POST", "/rescan", td_route_rescan, NULL, .flags = TD_ROUTE_ALL_MODELS},
    {"GET", "/openapi.json", td_route_openapi, .params = NULL},
    {"GET", "/", td_route_home, NULL, .flags = TD_ROUTE_PUBLIC},
    {"GET", "/web/{path}", td_route_web_file, NULL, .flags = TD_ROUTE_PUBLIC},
    {0},
};
