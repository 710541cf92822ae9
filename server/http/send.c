#include "server/http/send.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "server/http/range.h"
#include "server/http/response.h"
#include "server/http/stream.h"

typedef struct sending {
    td_request *request;
    const td_view *view;
    const char *content_type;
    char etag[2 * TD_HASH_BYTES + 3];
    unsigned status;
    td_device device;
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

static ssize_t read_nothing(void *context, uint64_t at, char *dst, size_t room)
{
    (void)context, (void)at, (void)dst, (void)room;
    return MHD_CONTENT_READER_END_WITH_ERROR;
}

static td_status send_headers(const sending *s, td_error *err)
{
    TD_TRY(td_open_files_check(&s->request->reader.files, err));
    return td_respond(
        s->request, s->status,
        MHD_create_response_from_callback(s->view->length, 1, read_nothing, NULL, NULL), err);
}

/* The request's body stays, since a file that proves stale has the handler run again. */
static td_status admit(const sending *s, uint64_t bytes, td_error *err)
{
    td_request *request = s->request;
    bytes += request->body.length + request->plans.bytes;
    return td_request_admit(request, (td_need){bytes, s->view->cost.computes, false}, err);
}

static td_status send_streamed(const sending *s, td_error *err)
{
    td_request *request = s->request;
    td_stream_size size = td_stream_size_for(request, s->view);
    td_stream *stream;
    TD_TRY(admit(s, td_stream_memory(size, s->view), err));
    TD_TRY(td_stream_open(&stream, request, s->view, size, err));
    TD_TRY(td_respond(request, s->status,
                      MHD_create_response_from_callback(s->view->length, size.buffer_bytes,
                                                        td_stream_read, stream, NULL),
                      err));
    request->streamed = s->view;
    return TD_OK;
}

static td_status send_buffered(const sending *s, td_error *err)
{
    if (s->view->cost.stages)
        TD_TRY(admit(s, s->view->cost.memory, err));
    TD_TRY(td_view_prepare(s->view, &s->request->reader, err));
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

static td_status send_by_sendfile(const sending *s, td_extent extent, td_error *err)
{
    td_request *request = s->request;
    int open_fd;
    TD_TRY(td_open_files_get(&open_fd, &request->reader.files, extent.file, err));
    TD_TRY(td_open_files_check(&request->reader.files, err));
    /* The file may be an adapter's, which only the plans keep, and they go before the transfer. */
    td_file copy = td_file_copy(&request->arena, extent.file);
    const td_file *file = td_arena_copy(&request->arena, &copy, sizeof copy);
    TD_TRY(td_arena_check(&request->arena, err));

    int fd = fcntl(open_fd, F_DUPFD_CLOEXEC, 0); /* the response closes it */
    if (fd < 0)
        return td_fail_errno(err, errno, "cannot open %s", file->name);
    struct MHD_Response *response =
        MHD_create_response_from_fd_at_offset64(s->view->length, fd, extent.offset);
    if (!response)
        close(fd);
    td_set_header(request, "X-Unchecked", "true");
    /* A cache would pass it to clients that do not check. */
    if (!request->service->config->sendfile)
        td_set_header(request, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    TD_TRY(td_respond(request, s->status, response, err));

    request->transfer =
        (td_transfer){.file = file, .fd = fd, .socket = request->connection->socket};
    td_sendfile_monitor_add(request->service->monitor, &request->transfer);
    return TD_OK;
}

/* Whether the client promises to ask for the revision again before it uses the bytes. With portable
 * revisions that proves nothing, since another replica may answer. */
static bool checks_afterwards(const td_request *request)
{
    const char *promise = td_request_header(request, "X-Check-Afterwards");
    return promise && strcmp(promise, "true") == 0 && td_request_param(request, "revision").data &&
           !request->service->config->portable_etags;
}

/* The sendfile setting covers only a file that the route has opened, so never an export. Under TLS,
 * libmicrohttpd would read the file 4 KiB at a time. */
static bool may_use_sendfile(td_extent *extent, const sending *s)
{
    const td_config *config = s->request->service->config;
    if (config->tls_cert)
        return false;
    if (checks_afterwards(s->request))
        return td_view_find_extent(extent, s->view);
    return config->sendfile && td_view_find_extent(extent, s->view) &&
           td_open_files_find(&s->request->reader.files, extent->file) >= 0;
}

/* For a small response, one read and one send beat both streaming and sendfile. */
static td_status send_bytes(const sending *s, td_error *err)
{
    td_request *request = s->request;
    request->response_bytes = s->view->length;
    TD_TRY(td_request_check_connection(request, err));
    bool is_small = s->view->length <= TD_SMALL_BYTES;
    td_extent extent;
    if (!is_small && may_use_sendfile(&extent, s))
        return send_by_sendfile(s, extent, err);
    TD_TRY(is_small ? send_buffered(s, err) : send_streamed(s, err));
    if (s->view->cost.converts)
        request->service->counters->conversions[s->device]++;
    return TD_OK;
}

/* By the bytes that are to be sent, which may be a small part of the body. */
static void choose_device(sending *s, td_device wanted)
{
    td_workload work = s->view->cost.work;
    work.values = td_min(work.values, td_ceil_div(s->view->length, TD_TARGET_BYTES(work.to)));
    s->device = td_reader_choose_device(&s->request->reader, wanted, work);
    td_set_header(s->request, "X-Tensor-Device", td_device_names[s->device]);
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

    if (body.view->cost.converts)
        choose_device(&s, body.device);
    td_set_header(request, MHD_HTTP_HEADER_CONTENT_TYPE, s.content_type);
    td_set_header(request, MHD_HTTP_HEADER_ETAG, s.etag);
    td_set_header(request, MHD_HTTP_HEADER_ACCEPT_RANGES, "bytes");
    bool has_body = !is_head && s.status != MHD_HTTP_NOT_MODIFIED;
    return has_body ? send_bytes(&s, err) : send_headers(&s, err);
}

td_status td_send_file(td_request *request, const td_file *file, const char *tag, td_error *err)
{
    td_arena *arena = &request->plans;
    td_view *view;
    TD_TRY(td_open_files_get(&(int){0}, &request->reader.files, file, err));
    TD_TRY(td_view_new(&view, arena, err));
    TD_TRY(td_view_add_array(
        view, td_stored_bytes(arena, request->model, (td_extent){file, 0}, file->stamp.size), err));
    return td_send(request, (td_body){view, tag, .content_type = td_content_type_of(file->name)},
                   err);
}
