#include "server/http/response.h"

#include "core/json/json.h"
#include "server/http/cors.h"
#include "server/http/router.h"
#include "server/http/s3_error.h"

static const struct {
    unsigned http;
    const char *code;
} statuses[TD_STATUS_COUNT] = {
    [TD_INVALID_PARAMETER] = {400, "invalid_parameter"},
    [TD_UNKNOWN_PARAMETER] = {400, "unknown_parameter"},
    [TD_BAD_REQUEST] = {400, "bad_request"},
    [TD_UNAUTHORIZED] = {401, "unauthorized"},
    [TD_FORBIDDEN] = {403, "forbidden"},
    [TD_FORBIDDEN_HOST] = {403, "forbidden_host"},
    [TD_ROUTE_NOT_FOUND] = {404, "route_not_found"},
    [TD_MODEL_NOT_FOUND] = {404, "model_not_found"},
    [TD_TENSOR_NOT_FOUND] = {404, "tensor_not_found"},
    [TD_FILE_NOT_FOUND] = {404, "file_not_found"},
    [TD_KEY_NOT_FOUND] = {404, "key_not_found"},
    [TD_METHOD_NOT_ALLOWED] = {405, "method_not_allowed"},
    [TD_AMBIGUOUS_ALIAS] = {409, "ambiguous_alias"},
    [TD_MODEL_CHANGED] = {409, "model_changed"},
    [TD_STALE_FILE] = {409, "model_changed"},
    [TD_PRECONDITION_FAILED] = {412, "precondition_failed"},
    [TD_BODY_TOO_LARGE] = {413, "body_too_large"},
    [TD_RANGE_NOT_SATISFIABLE] = {416, "range_not_satisfiable"},
    [TD_INVALID_MODEL] = {422, "invalid_model"},
    [TD_UNSUPPORTED_DTYPE] = {422, "unsupported_dtype"},
    [TD_UNSUPPORTED_CONVERSION] = {422, "unsupported_conversion"},
    [TD_UNSUPPORTED_ARCHITECTURE] = {422, "unsupported_architecture"},
    [TD_CANNOT_MERGE] = {422, "cannot_merge"},
    [TD_NEEDS_SCALES] = {422, "needs_scales"},
    [TD_DTYPE_REQUIRED] = {422, "dtype_required"},
    [TD_EXPECTATION_FAILED] = {422, "expectation_failed"},
    [TD_DEVICE_UNAVAILABLE] = {422, "device_unavailable"},
    [TD_OUT_OF_BOUNDS] = {422, "out_of_bounds"},
    [TD_UNEVEN_SHARD] = {422, "uneven_shard"},
    [TD_CANNOT_SPLIT] = {422, "cannot_split"},
    [TD_RESULT_TOO_LARGE] = {422, "result_too_large"},
    [TD_IO_ERROR] = {500, "io_error"},
    [TD_BAD_SETTING] = {500, "bad_setting"},
    [TD_NO_MEMORY] = {503, "overloaded"},
    [TD_OVERLOADED] = {503, "overloaded"},
    [TD_NOT_READY] = {503, "not_ready"},
};

const char *td_error_code(td_status code)
{
    return statuses[code].code;
}

td_status td_respond(td_request *request, unsigned status, struct MHD_Response *response,
                     td_error *err)
{
    td_set_header(request, "X-Content-Type-Options", "nosniff");
    if (request->model)
        td_set_header(request, "X-Model-Revision", request->model->revision);
    if (request->service->draining || request->connection->is_spare)
        td_set_header(request, MHD_HTTP_HEADER_CONNECTION, "close");
    td_add_cors_headers(request);

    const td_buffer *headers = &request->headers;
    bool complete = response && !headers->failed;
    for (size_t at = 0; complete && at < headers->length;) {
        const char *name = headers->data + at, *value = name + strlen(name) + 1;
        complete = MHD_add_response_header(response, name, value) == MHD_YES;
        at = (size_t)(value - headers->data) + strlen(value) + 1;
    }
    td_buffer_free(&request->headers);
    if (!complete) {
        if (response)
            MHD_destroy_response(response);
        return td_fail_memory(err);
    }
    request->status = status;
    request->response = response;
    return TD_OK;
}

static td_status respond_text(td_request *request, unsigned status, const char *content_type,
                              td_buffer *text, td_error *err)
{
    struct MHD_Response *response =
        text->failed
            ? NULL
            : MHD_create_response_from_buffer(text->length, text->data, MHD_RESPMEM_MUST_FREE);
    request->response_bytes = text->length;
    if (response)
        text->data = NULL;
    td_buffer_free(text);
    td_set_header(request, MHD_HTTP_HEADER_CONTENT_TYPE, content_type);
    return td_respond(request, status, response, err);
}

static td_status admit_and_respond(td_request *request, unsigned status, const char *content_type,
                                   td_buffer *text, td_error *err)
{
    if (text->length > TD_SMALL_BYTES) {
        /* The text is already in memory, so waiting would save nothing. */
        td_need need = {text->length, .is_light = true};
        if (text->length > request->ticket.bytes &&
            td_admit(&request->service->admission, &request->ticket, need, NULL, err) != TD_OK) {
            td_buffer_free(text);
            return err->code;
        }
        request->text_memory = text->length;
    }
    return respond_text(request, status, content_type, text, err);
}

static td_status respond_json(td_request *request, unsigned status, td_buffer *text, td_error *err)
{
    td_buffer_puts(text, "\n");
    return admit_and_respond(request, status, "application/json", text, err);
}

td_status td_respond_text(td_request *request, const char *content_type, td_buffer *text,
                          td_error *err)
{
    return respond_text(request, MHD_HTTP_OK, content_type, text, err);
}

td_status td_respond_xml(td_request *request, td_buffer *text, td_error *err)
{
    return admit_and_respond(request, MHD_HTTP_OK, TD_XML_TYPE, text, err);
}

td_status td_respond_json_if(td_status status, td_request *request, td_buffer *text, td_error *err)
{
    if (status == TD_OK)
        return respond_json(request, MHD_HTTP_OK, text, err);
    td_buffer_free(text);
    return status;
}

td_status td_respond_json(td_request *request, json_t *value, td_error *err)
{
    td_buffer text = {0};
    td_json_append(&text, value);
    return respond_json(request, MHD_HTTP_OK, &text, err);
}

json_t *td_error_json(td_status code, const char *message)
{
    return json_pack("{ssso}", "code", statuses[code].code, "message", td_json_string(message));
}

/* The Hub's client waits and asks again after a 429, but gives up after a 503. */
static unsigned status_of(const td_request *request, td_status code)
{
    bool is_overload = code == TD_OVERLOADED || code == TD_NO_MEMORY;
    return is_overload && td_starts_with(request->path, "/hf/") ? MHD_HTTP_TOO_MANY_REQUESTS
                                                                : statuses[code].http;
}

static void describe_error(td_buffer *text, td_request *request, const td_error *error)
{
    const td_route *route = request->route;
    json_t *cause = route && route->describe_error ? route->describe_error(request, error)
                                                   : td_error_json(error->code, error->message);
    td_json_append(text, json_pack("{so}", "error", cause));
    td_buffer_puts(text, "\n");
}

void td_respond_error(td_request *request, const td_error *error)
{
    unsigned status = status_of(request, error->code);
    request->error = error->code;
    td_buffer_free(&request->headers);
    request->headers = request->error_headers;
    request->error_headers = (td_buffer){0};
    request->text_memory = 0;
    td_buffer text = {0};
    if (request->is_s3)
        status = td_s3_describe_error(&text, request, error, status);
    else
        describe_error(&text, request, error);
    if (status == MHD_HTTP_UNAUTHORIZED)
        td_set_header(request, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
    if (status == MHD_HTTP_SERVICE_UNAVAILABLE || status == MHD_HTTP_TOO_MANY_REQUESTS)
        td_set_header(request, MHD_HTTP_HEADER_RETRY_AFTER, "1");
    td_error unused;
    respond_text(request, status, request->is_s3 ? TD_XML_TYPE : "application/json", &text,
                 &unused);
}
