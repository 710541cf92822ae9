#include "server/http/record.h"

#include "core/base/clock.h"
#include "core/base/util.h"
#include "server/http/admit.h"
#include "server/http/reply.h"
#include "server/http/router.h"

/* As nginx has it: the client left, or was cut off, before there was an answer. */
enum { NO_ANSWER = 499 };

/* libmicrohttpd does not say how much of an answer it sent, but the kernel knows what arrived. */
static uint64_t bytes_delivered(const td_request *request)
{
    return request->answer_bytes > TD_SMALL_BYTES ? td_client_delivered(request->client) : 0;
}

void td_record_answer(td_request *request)
{
    if (strcmp(request->method, MHD_HTTP_METHOD_HEAD) == 0 ||
        request->status == MHD_HTTP_NOT_MODIFIED)
        request->answer_bytes = 0;
    request->answered_us = td_now_us();
    request->delivered_before = bytes_delivered(request);
}

static void write_log(td_exchange *exchange, const td_request *request)
{
    exchange->peer =
        MHD_get_connection_info(request->connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)
            ->client_addr;
    exchange->params = request->route ? request->route->params : NULL;
    exchange->method = request->method;
    exchange->target = td_buffer_text(&request->client->target);
    exchange->version = request->version;
    exchange->referer = td_request_header(request, MHD_HTTP_HEADER_REFERER);
    exchange->agent = td_request_header(request, MHD_HTTP_HEADER_USER_AGENT);
    td_access_log_write(&request->service->access_log, exchange);
}

void td_record_end(const td_request *request, bool is_whole)
{
    const td_service *service = request->service;
    uint64_t now = td_now_us();
    td_exchange exchange = {
        .route = request->route ? (size_t)(request->route - service->routes)
                                : service->tally->route_count,
        .status = request->response ? request->status : NO_ANSWER,
        .error = request->error,
        .error_code = td_error_code(request->error),
        .is_whole = is_whole,
        .bytes = is_whole ? request->answer_bytes
                          : td_min(bytes_delivered(request) - request->delivered_before,
                                   request->answer_bytes),
        .first_byte_us = (request->response ? request->answered_us : now) - request->began_us,
        .last_byte_us = now - request->began_us};
    td_tally_add(service->tally, &exchange);
    if (service->access_log.path)
        write_log(&exchange, request);
}
