#include "server/http/counters.h"

#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/util.h"
#include "server/http/response.h"
#include "server/http/router.h"

const uint64_t td_bucket_us[TD_BUCKETS - 1] = {100,      300,      1000,     3000,    10000,
                                               30000,    100000,   300000,   1000000, 3000000,
                                               10000000, 60000000, 600000000};

td_status td_counters_new(td_counters **counters, size_t route_count, td_error *err)
{
    *counters = calloc(1, sizeof **counters + (route_count + 1) * sizeof(td_route_counters));
    if (!*counters)
        return td_fail_memory(err);
    (*counters)->route_count = route_count;
    return TD_OK;
}

static void observe(td_histogram *histogram, uint64_t us)
{
    size_t bucket = 0;
    while (bucket < TD_BUCKETS - 1 && us > td_bucket_us[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum_us += us;
}

static void add_record(td_counters *counters, const td_request_record *record)
{
    td_route_counters *route = &counters->routes[record->route];
    observe(&route->first_byte, record->first_byte_us);
    observe(&route->last_byte, record->last_byte_us);
    route->bytes += record->bytes;
    route->by_status[record->status]++;
    if (!record->is_whole)
        route->cut_short++;
    if (record->error != TD_OK)
        counters->errors[record->error]++;
}

/* nginx's status for a client that left, or was cut off, before there was a response. */
enum { NO_RESPONSE = 499 };

/* libmicrohttpd does not say how much of a response it sent, but the kernel knows what arrived. */
static uint64_t bytes_delivered(const td_request *request)
{
    return request->response_bytes > TD_SMALL_BYTES ? td_connection_delivered(request->connection)
                                                    : 0;
}

void td_count_response(td_request *request)
{
    if (strcmp(request->method, MHD_HTTP_METHOD_HEAD) == 0 ||
        request->status == MHD_HTTP_NOT_MODIFIED)
        request->response_bytes = 0;
    request->responded_us = td_now_us();
    request->delivered_before = bytes_delivered(request);
}

static void write_log(td_request_record *record, const td_request *request)
{
    record->peer =
        MHD_get_connection_info(request->mhd, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
    record->params = request->route ? request->route->params : NULL;
    record->token_name = request->token ? request->token->name : NULL;
    record->method = request->method;
    record->target = td_buffer_text(&request->connection->target);
    record->version = request->version;
    record->referer = td_request_header(request, MHD_HTTP_HEADER_REFERER);
    record->agent = td_request_header(request, MHD_HTTP_HEADER_USER_AGENT);
    td_access_log_write(&request->service->access_log, record);
}

void td_count_request(const td_request *request, bool is_whole)
{
    const td_service *service = request->service;
    uint64_t now = td_now_us();
    td_request_record record = {
        .route = request->route ? (size_t)(request->route - service->routes)
                                : service->counters->route_count,
        .status = request->response ? request->status : NO_RESPONSE,
        .error = request->error,
        .error_code = td_error_code(request->error),
        .is_whole = is_whole,
        .bytes = is_whole ? request->response_bytes
                          : td_min(bytes_delivered(request) - request->delivered_before,
                                   request->response_bytes),
        .first_byte_us = (request->response ? request->responded_us : now) - request->began_us,
        .last_byte_us = now - request->began_us};
    add_record(service->counters, &record);
    if (service->access_log.path)
        write_log(&record, request);
}
