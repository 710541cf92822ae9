#include "server/http/record.h"

#include "core/base/clock.h"
#include "core/base/util.h"
#include "server/http/admit.h"
#include "server/http/response.h"
#include "server/http/router.h"

/* As nginx has it: the client left, or was cut off, before there was an answer. */
enum { NO_ANSWER = 499 };

/* libmicrohttpd does not say how much of an answer it sent, but the kernel knows what arrived. */
static uint64_t bytes_delivered(const td_request *request)
{
    return request->response_bytes > TD_SMALL_BYTES ? td_connection_delivered(request->connection)
                                                    : 0;
}

void td_record_answer(td_request *request)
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
    record->method = request->method;
    record->target = td_buffer_text(&request->connection->target);
    record->version = request->version;
    record->referer = td_request_header(request, MHD_HTTP_HEADER_REFERER);
    record->agent = td_request_header(request, MHD_HTTP_HEADER_USER_AGENT);
    td_access_log_write(&request->service->access_log, record);
}

void td_record_end(const td_request *request, bool is_whole)
{
    const td_service *service = request->service;
    uint64_t now = td_now_us();
    td_request_record record = {
        .route = request->route ? (size_t)(request->route - service->routes)
                                : service->counters->route_count,
        .status = request->response ? request->status : NO_ANSWER,
        .error = request->error,
        .error_code = td_error_code(request->error),
        .is_whole = is_whole,
        .bytes = is_whole ? request->response_bytes
                          : td_min(bytes_delivered(request) - request->delivered_before,
                                   request->response_bytes),
        .first_byte_us = (request->response ? request->responded_us : now) - request->began_us,
        .last_byte_us = now - request->began_us};
    td_counters_add(service->counters, &record);
    if (service->access_log.path)
        write_log(&record, request);
}
