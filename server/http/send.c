#include "server/http/send.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "core/base/log.h"
#include "server/http/range.h"
#include "server/http/response.h"

typedef struct sending {
    td_request *request;
    const td_view *view;
    const char *content_type;
    char etag[2 * TD_HASH_BYTES + 3];
    unsigned status;
} sending;

/* ---- Which bytes ---- */

static td_status narrow(sending *s, td_range range, td_error *err)
{
    const td_view *whole = s->view;
    td_view *part;
    TD_TRY(td_view_new(&part, &s->request->plans, err));
    s->view = part;
    return td_view_add_range(part, whole, range.first, range.length, err);
}

/* range= makes a new resource, with its own ETag. A Range header selects a part of the same
 * resource. */
static td_status apply_range_param(sending *s, const char *tag, td_error *err)
{
    char range_tag[TD_TAG_DIGITS + 1];
    td_range range;
    TD_TRY(
        td_parse_range_param(&range, td_request_param(s->request, "range"), s->view->length, err));
    if (range.length != s->view->length) {
        td_hash hash = td_hash_begin();
        td_hash_bytes(&hash, tag, strlen(tag));
        td_hash_bytes(&hash, &range, sizeof range);
        TD_TRY(td_hash_end_tag(range_tag, &hash, err));
        TD_TRY(narrow(s, range, err));
        tag = range_tag;
        s->content_type = NULL; /* a part of a JSON file is not JSON, and the status is 200 */
    }
    size_t length = td_min(strlen(tag), 2 * TD_HASH_BYTES);
    memcpy(s->etag + 1, tag, length);
    s->etag[0] = s->etag[length + 1] = '"';
    return TD_OK;
}

/* Without printf, which would take a tenth of the planning of a small request. */
static void append_content_range(td_buffer *out, td_range range, uint64_t length)
{
    td_buffer_puts(out, "bytes ");
    td_buffer_put_u64(out, range.first);
    td_buffer_puts(out, "-");
    td_buffer_put_u64(out, range.first + range.length - 1);
    td_buffer_puts(out, "/");
    td_buffer_put_u64(out, length);
}

static td_status select_one_range(sending *s, td_range range, td_error *err)
{
    td_buffer header = {0};
    append_content_range(&header, range, s->view->length);
    td_set_header(s->request, MHD_HTTP_HEADER_CONTENT_RANGE, td_buffer_text(&header));
    s->request->headers.failed |= header.failed;
    td_buffer_free(&header);
    return narrow(s, range, err);
}

static td_status select_ranges(sending *s, const td_range *ranges, size_t count, td_error *err)
{
    uint8_t random[12];
    char boundary[2 * sizeof random + 1];
    if (getentropy(random, sizeof random) != 0)
        return td_fail_memory(err);
    td_hex_encode(boundary, random, sizeof random);

    td_view *parts;
    TD_TRY(td_view_new(&parts, &s->request->plans, err));
    for (size_t i = 0; i < count; i++) {
        td_buffer head = {0};
        td_buffer_printf(&head, "%s--%s\r\nContent-Type: %s\r\nContent-Range: ", i ? "\r\n" : "",
                         boundary, s->content_type);
        append_content_range(&head, ranges[i], s->view->length);
        td_buffer_puts(&head, "\r\n\r\n");
        TD_TRY(td_view_add_buffer(parts, &head, err));
        TD_TRY(td_view_add_range(parts, s->view, ranges[i].first, ranges[i].length, err));
    }
    td_buffer tail = {0};
    td_buffer_printf(&tail, "\r\n--%s--\r\n", boundary);
    TD_TRY(td_view_add_buffer(parts, &tail, err));
    s->view = parts;
    s->content_type =
        td_arena_printf(&s->request->plans, "multipart/byteranges; boundary=%s", boundary);
    return s->content_type ? TD_OK : td_fail_memory(err);
}

static td_status apply_range_header(sending *s, td_error *err)
{
    const char *header = td_request_header(s->request, MHD_HTTP_HEADER_RANGE);
    const char *if_range = td_request_header(s->request, MHD_HTTP_HEADER_IF_RANGE);
    if (!header || (if_range && !td_text_is(td_text_trim(td_text_of(if_range)), s->etag)))
        return TD_OK;

    td_buffer list = {0};
    td_status status = td_parse_range_header(&list, header, s->view->length, err);
    const td_range *ranges = TD_ITEMS(&list, td_range);
    size_t count = TD_ITEM_COUNT(&list, td_range);
    if (status == TD_RANGE_NOT_SATISFIABLE) {
        char whole[32];
        snprintf(whole, sizeof whole, "bytes */%" PRIu64, s->view->length);
        td_set_error_header(s->request, MHD_HTTP_HEADER_CONTENT_RANGE, whole);
    } else if (status == TD_OK && count) {
        s->status = MHD_HTTP_PARTIAL_CONTENT;
        status =
            count == 1 ? select_one_range(s, *ranges, err) : select_ranges(s, ranges, count, err);
    }
    td_buffer_free(&list);
    return status;
}

/* In the order of RFC 9110, section 13.2.2. */
static td_status apply_conditions(sending *s, bool is_head, td_error *err)
{
    const char *if_match = td_request_header(s->request, MHD_HTTP_HEADER_IF_MATCH);
    const char *if_none_match = td_request_header(s->request, MHD_HTTP_HEADER_IF_NONE_MATCH);
    if (if_match && !td_etag_listed(if_match, s->etag, false))
        return td_fail(err, TD_PRECONDITION_FAILED,
                       "If-Match does not name the current ETag, %s; fetch the new content",
                       s->etag);
    if (if_none_match && td_etag_listed(if_none_match, s->etag, true)) {
        s->status = MHD_HTTP_NOT_MODIFIED;
        return TD_OK;
    }
    return is_head ? TD_OK : apply_range_header(s, err);
}

/* ---- How they get to libmicrohttpd ---- */

static ssize_t read_stream(void *context, uint64_t at, char *dst, size_t room)
{
    td_request *request = context;
    td_service *service = request->service;
    const td_view *view = request->streamed;
    if (!view)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    bool cores_are_busy = view->cost.computes && view->cost.device != TD_DEVICE_CUDA &&
                          td_admission_usage_of(&service->admission).conversions >
                              td_pool_workers(service->engine.pool);
    size_t step = td_pacer_begin_read(&request->pacer, cores_are_busy);
    size_t length = td_min(td_min(room, step), view->length - at);
    td_error err;
    if (td_view_read(dst, view, &request->reader, at, length, &err) != TD_OK) {
        if (err.code != TD_BAD_REQUEST) /* do not log that a client has left */
            td_log_warning("cut an answer short: %s", err.message);
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    td_pacer_end_read(&request->pacer);
    return (ssize_t)length;
}

/* Without a buffer, it sends only the headers. */
static td_status send_streamed(const sending *s, size_t buffer_bytes, td_error *err)
{
    td_request *request = s->request;
    TD_TRY(td_respond(request, s->status,
                      MHD_create_response_from_callback(s->view->length, td_max(buffer_bytes, 1),
                                                        read_stream, request, NULL),
                      err));
    request->streamed = buffer_bytes ? s->view : NULL;
    request->pacer = td_pacer_for(buffer_bytes);
    return TD_OK;
}

static td_status send_buffered(const sending *s, td_error *err)
{
    td_pace_small_response();
    size_t length = s->view->length;
    void *bytes = malloc(length + 1);
    td_status status = bytes ? td_view_read(bytes, s->view, &s->request->reader, 0, length, err)
                             : td_fail_memory(err);
    struct MHD_Response *response =
        status == TD_OK ? MHD_create_response_from_buffer(length, bytes, MHD_RESPMEM_MUST_FREE)
                        : NULL;
    if (!response)
        free(bytes);
    return status == TD_OK ? td_respond(s->request, s->status, response, err) : status;
}

static td_status send_by_sendfile(const sending *s, td_extent extent, int open_fd, td_error *err)
{
    td_request *request = s->request;
    int fd = fcntl(open_fd, F_DUPFD_CLOEXEC, 0); /* the response closes it */
    if (fd < 0)
        return td_fail_errno(err, errno, "cannot open %s", extent.file->name);
    struct MHD_Response *response =
        MHD_create_response_from_fd_at_offset64(s->view->length, fd, extent.offset);
    if (!response)
        close(fd);
    TD_TRY(td_respond(request, s->status, response, err));

    request->transfer =
        (td_transfer){.file = extent.file, .fd = fd, .socket = request->connection->socket};
    td_sendfile_monitor_add(request->service->monitor, &request->transfer);
    return TD_OK;
}

/* The descriptor to give sendfile, or -1. That is for a file that the route has opened, so never
 * for an export. Under TLS, libmicrohttpd would read the file 4 KiB at a time. */
static int fd_for_sendfile(td_extent *extent, const sending *s)
{
    const td_config *config = s->request->service->config;
    if (!config->sendfile || config->tls_cert || !td_view_find_extent(extent, s->view))
        return -1;
    return td_open_files_find(&s->request->reader.files, extent->file);
}

/* Once half of the buffer memory is in use, new responses get smaller chunks. */
static size_t choose_buffer(const sending *s)
{
    td_service *service = s->request->service;
    size_t chunk = td_view_chunk_bytes(s->view, service->engine.pool);
    uint64_t others = td_admission_usage_of(&service->admission).bytes - s->request->ticket.bytes;
    bool is_tight = others + 2 * chunk > service->config->buffer_memory / 2;
    return td_min(s->view->length, is_tight ? TD_FIRST_STEP_BYTES : chunk);
}

/* For a small response, one read and one send beat both streaming and sendfile. */
static td_status send_bytes(const sending *s, td_error *err)
{
    td_request *request = s->request;
    const td_cost *cost = &s->view->cost;
    bool is_small = s->view->length <= TD_SMALL_BYTES;
    td_extent extent;
    int fd = is_small ? -1 : fd_for_sendfile(&extent, s);
    size_t buffer_bytes = is_small || fd >= 0 ? 0 : choose_buffer(s);

    request->response_bytes = s->view->length;
    TD_TRY(td_request_check_connection(request, err));
    if (buffer_bytes || cost->stages) {
        /* The request's body stays, since a file that proves stale has the handler run again. */
        uint64_t bytes = request->body.length + request->plans.bytes + buffer_bytes +
                         td_cost_memory(cost, buffer_bytes);
        TD_TRY(td_request_admit(request, (td_need){bytes, cost->computes, false}, err));
    }
    TD_TRY(td_view_prepare(s->view, &request->reader, err));
    if (cost->device != TD_DEVICE_AUTO)
        request->service->counters->conversions[cost->device]++;
    if (is_small)
        return send_buffered(s, err);
    TD_TRY(td_open_files_check(&request->reader.files, err));
    return fd >= 0 ? send_by_sendfile(s, extent, fd, err) : send_streamed(s, buffer_bytes, err);
}

td_status td_send(td_request *request, td_body body, td_error *err)
{
    sending s = {request, body.view, body.content_type, .status = MHD_HTTP_OK};
    char tag[TD_TAG_DIGITS + 1];
    if (!body.tag)
        TD_TRY(td_view_tag(tag, body.view, request->model->revision, err));
    TD_TRY(apply_range_param(&s, body.tag ? body.tag : tag, err));
    if (!s.content_type)
        s.content_type = "application/octet-stream";
    bool is_head = strcmp(request->method, MHD_HTTP_METHOD_HEAD) == 0;
    TD_TRY(apply_conditions(&s, is_head, err));

    td_set_header(request, MHD_HTTP_HEADER_CONTENT_TYPE, s.content_type);
    td_set_header(request, MHD_HTTP_HEADER_ETAG, s.etag);
    td_set_header(request, MHD_HTTP_HEADER_ACCEPT_RANGES, "bytes");
    if (!is_head && s.status != MHD_HTTP_NOT_MODIFIED)
        return send_bytes(&s, err);
    TD_TRY(td_open_files_check(&request->reader.files, err));
    return send_streamed(&s, 0, err);
}

td_status td_send_file(td_request *request, const td_file *file, const char *tag, td_error *err)
{
    td_arena *arena = &request->plans;
    td_view *view;
    TD_TRY(td_open_files_get(&(int){0}, &request->reader.files, file, err));
    TD_TRY(td_view_new(&view, arena, err));
    TD_TRY(td_view_add_array(
        view, td_stored_bytes(arena, request->model, (td_extent){file, 0}, file->stamp.size), err));
    return td_send(request, (td_body){view, tag, td_content_type_of(file->name)}, err);
}
