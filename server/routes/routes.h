#pragma once

#include "server/http/router.h"

extern const td_route td_routes[];

td_status td_route_home(td_request *request, td_error *err);
td_status td_route_web_file(td_request *request, td_error *err);
td_status td_route_openapi(td_request *request, td_error *err);
td_status td_route_health(td_request *request, td_error *err);
td_status td_route_ready(td_request *request, td_error *err);
td_status td_route_metrics(td_request *request, td_error *err);
td_status td_route_info(td_request *request, td_error *err);
td_status td_route_rescan(td_request *request, td_error *err);
td_status td_route_models(td_request *request, td_error *err);
td_status td_route_model(td_request *request, td_error *err);
td_status td_route_metadata(td_request *request, td_error *err);
td_status td_route_tensors(td_request *request, td_error *err);
td_status td_route_tensor_info(td_request *request, td_error *err);
td_status td_route_tensor_bytes(td_request *request, td_error *err);
td_status td_route_decoding(td_request *request, td_error *err);
td_status td_route_compatible(td_request *request, td_error *err);
td_status td_route_pretrained(td_request *request, td_error *err);
td_status td_route_export(td_request *request, td_error *err);
td_status td_route_batch(td_request *request, td_error *err);
td_status td_route_file(td_request *request, td_error *err);
td_status td_route_tensor_stats(td_request *request, td_error *err);
td_status td_route_model_stats(td_request *request, td_error *err);
td_status td_route_check(td_request *request, td_error *err);
td_status td_route_diff(td_request *request, td_error *err);
td_status td_route_s3_bucket(td_request *request, td_error *err);
td_status td_route_s3_object(td_request *request, td_error *err);
td_status td_route_hub_whoami(td_request *request, td_error *err);
td_status td_route_hub_repos(td_request *request, td_error *err);
td_status td_route_hub_api(td_request *request, td_error *err);
td_status td_route_hub_file(td_request *request, td_error *err);

struct json_t *td_hub_describe_error(td_request *request, const td_error *error);
