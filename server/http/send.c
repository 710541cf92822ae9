#include "server/http/send.h"

#include <inttypes.h>
#include <sys/random.h>

#include "server/http/body.h"
#include "server/http/range.h"
#include "server/http/response.h"

typedef struct answer {
    td_view *view;
    const char *content_type;
    char etag[2 * TD_HASH_BYTES + 3];
    unsigned status;
} answer;

static td_status apply_range_param(td_view *view, td_hash *identity, const td_request *request,
                                   td_error *err)
{
    td_range range;
    TD_TRY(td_parse_range_param(&range, td_request_param(request, "range"), td_view_length(view),
                                err));
    td_hash_bytes(identity, &range, sizeof range);
    if (range.length == td_view_length(view))
        return TD_OK;
    return td_view_splice(view, &(td_piece){.first = range.first, .length = range.length}, 1, err);
}

static td_status plan_tagged(char tag[TD_TAG_DIGITS + 1], td_view *view, const char **content_type,
                             td_request *request, td_plan_fn *plan, td_error *err)
{
    td_hash identity = td_hash_begin();
    td_hash_bytes(&identity, request->model->revision, TD_TAG_DIGITS);
    td_status status = plan(view, &identity, content_type, request, err);
    uint64_t whole = td_view_length(view);
    if (status == TD_OK)
        status = apply_range_param(view, &identity, request, err);
    if (td_view_length(view) != whole) /* a piece of JSON is not JSON, and no 206 says so */
        *content_type = NULL;

    td_error unused;
    return td_hash_end_tag(tag, &identity, &unused) == TD_OK ? status : td_fail_memory(err);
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

static td_status splice_one(answer *a, td_request *request, td_range range, td_error *err)
{
    td_buffer header = {0};
    append_content_range(&header, range, td_view_length(a->view));
    td_set_header(request, MHD_HTTP_HEADER_CONTENT_RANGE, td_buffer_text(&header));
    request->headers.failed |= header.failed;
    td_buffer_free(&header);
    return td_view_splice(a->view, &(td_piece){.first = range.first, .length = range.length}, 1,
                          err);
}

static td_status splice_multipart(answer *a, td_request *request, const td_range *ranges,
                                  size_t count, td_error *err)
{
    uint8_t random[12];
    char boundary[2 * sizeof random + 1];
    td_arena *arena = &request->arena;
    td_piece *pieces = td_arena_alloc(arena, (count + 1) * sizeof *pieces);
    if (!pieces || getentropy(random, sizeof random) != 0)
        return td_fail_memory(err);
    td_hex_encode(boundary, random, sizeof random);

    for (size_t i = 0; i < count; i++) {
        td_buffer text = {0};
        td_buffer_printf(&text, "%s--%s\r\nContent-Type: %s\r\nContent-Range: ", i ? "\r\n" : "",
                         boundary, a->content_type);
        append_content_range(&text, ranges[i], td_view_length(a->view));
        td_buffer_puts(&text, "\r\n\r\n");
        const char *head = text.failed ? NULL : td_arena_text(arena, text.data, text.length);
        td_buffer_free(&text);
        if (!head)
            return td_fail_memory(err);
        pieces[i] = (td_piece){td_text_of(head), ranges[i].first, ranges[i].length};
    }
    const char *tail = td_arena_printf(arena, "\r\n--%s--\r\n", boundary);
    a->content_type = td_arena_printf(arena, "multipart/byteranges; boundary=%s", boundary);
    if (!tail || !a->content_type)
        return td_fail_memory(err);
    pieces[count].prefix = td_text_of(tail);
    return td_view_splice(a->view, pieces, count + 1, err);
}

static td_status apply_range_header(answer *a, td_request *request, td_error *err)
{
    const char *header = td_request_header(request, MHD_HTTP_HEADER_RANGE);
    const char *if_range = td_request_header(request, MHD_HTTP_HEADER_IF_RANGE);
    if (!header || (if_range && !td_text_is(td_text_trim(td_text_of(if_range)), a->etag)))
        return TD_OK;

    td_buffer list = {0};
    td_status status = td_parse_range_header(&list, header, td_view_length(a->view), err);
    const td_range *ranges = TD_ITEMS(&list, td_range);
    size_t count = TD_ITEM_COUNT(&list, td_range);
    if (status == TD_RANGE_NOT_SATISFIABLE) {
        char whole[32];
        snprintf(whole, sizeof whole, "bytes */%" PRIu64, td_view_length(a->view));
        td_set_error_header(request, MHD_HTTP_HEADER_CONTENT_RANGE, whole);
    } else if (status == TD_OK && count) {
        a->status = MHD_HTTP_PARTIAL_CONTENT;
        status = count == 1 ? splice_one(a, request, *ranges, err)
                            : splice_multipart(a, request, ranges, count, err);
    }
    td_buffer_free(&list);
    return status;
}

/* In the order of RFC 9110, section 13.2.2. */
static td_status apply_conditions(answer *a, td_request *request, bool is_get, td_error *err)
{
    const char *if_match = td_request_header(request, MHD_HTTP_HEADER_IF_MATCH);
    const char *if_none_match = td_request_header(request, MHD_HTTP_HEADER_IF_NONE_MATCH);
    if (if_match && !td_etag_listed(if_match, a->etag, false))
        return td_fail(err, TD_PRECONDITION_FAILED,
                       "If-Match does not name the current ETag, %s; fetch the new content",
                       a->etag);
    if (if_none_match && td_etag_listed(if_none_match, a->etag, true)) {
        a->status = MHD_HTTP_NOT_MODIFIED;
        return TD_OK;
    }
    return is_get ? apply_range_header(a, request, err) : TD_OK;
}

td_status td_send_tagged(td_request *request, td_view *view, const char *tag,
                         const char *content_type, td_error *err)
{
    answer a = {.view = view,
                .status = MHD_HTTP_OK,
                .content_type = content_type ? content_type : "application/octet-stream"};
    size_t length = strnlen(tag, 2 * TD_HASH_BYTES);
    memcpy(a.etag + 1, tag, length);
    a.etag[0] = a.etag[length + 1] = '"';
    bool is_get = strcmp(request->method, MHD_HTTP_METHOD_HEAD) != 0;
    td_status status = apply_conditions(&a, request, is_get, err);
    if (status != TD_OK) {
        td_view_free(a.view);
        return status;
    }
    td_set_header(request, MHD_HTTP_HEADER_CONTENT_TYPE, a.content_type);
    td_set_header(request, MHD_HTTP_HEADER_ETAG, a.etag);
    td_set_header(request, MHD_HTTP_HEADER_ACCEPT_RANGES, "bytes");
    return td_respond_view(request, a.status, a.view, is_get && a.status != MHD_HTTP_NOT_MODIFIED,
                           err);
}

td_status td_send_view(td_request *request, td_plan_fn *plan, td_error *err)
{
    td_view *view;
    char tag[TD_TAG_DIGITS + 1];
    const char *content_type = NULL;
    TD_TRY(td_view_new(&view, request->model, &request->service->engine, err));
    td_status status = plan_tagged(tag, view, &content_type, request, plan, err);
    if (status == TD_OK)
        return td_send_tagged(request, view, tag, content_type, err);
    td_view_free(view);
    return status;
}
