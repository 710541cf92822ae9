#include "server/http/body.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/util.h"
#include "server/http/admit.h"
#include "server/http/pacing.h"
#include "server/http/response.h"

enum {
    /* Reads start small and grow while they are quick. So a scattered selection on a slow disk
     * keeps sending, and stops soon after its client leaves. */
    FIRST_STEP = 128 * 1024,
    LEAST_STEP = 4 * 1024,
    SLOW_READ_MS = 250,
    CROWDED_STEP = 256 * 1024,
};

typedef struct stream {
    td_view *view;
    td_service *service;
    bool on_cpu; /* it computes, and not on the GPU */
    size_t step;
} stream;

/* With more conversions than cores there is no worker to share a chunk with, and each would keep
 * its core for milliseconds. Short steps and a yield between them let small requests through. */
static size_t give_way(const stream *s, size_t length)
{
    if (!s->on_cpu || td_admission_usage_of(&s->service->admission).conversions <=
                          td_pool_workers(s->service->engine.pool))
        return length;
    sched_yield();
    return td_min(length, CROWDED_STEP);
}

static ssize_t read_stream(void *context, uint64_t at, char *dst, size_t room)
{
    stream *s = context;
    size_t length = give_way(s, td_min(td_min(room, s->step), td_view_length(s->view) - at));
    uint64_t start = td_now_ms();
    td_error err = {0};
    if (td_view_read(s->view, dst, at, length, &err) != TD_OK) {
        td_log_warning("cut an answer short: %s", err.message);
        return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    s->step = td_now_ms() - start > SLOW_READ_MS
                  ? td_max(s->step / 2, LEAST_STEP)
                  : td_min(s->step * 2, td_view_chunk_bytes(s->view));
    return (ssize_t)length;
}

static void free_stream(void *context)
{
    td_view_free(((stream *)context)->view);
    free(context);
}

static td_status reply_streamed(td_request *request, unsigned status, td_view *view, size_t room,
                                bool on_cpu, td_error *err)
{
    stream *s = malloc(sizeof *s);
    if (!s) {
        td_view_free(view);
        return td_fail_memory(err);
    }
    *s = (stream){view, request->service, on_cpu, FIRST_STEP};
    struct MHD_Response *response =
        MHD_create_response_from_callback(td_view_length(view), room, read_stream, s, free_stream);
    if (!response)
        free_stream(s);
    return td_respond(request, status, response, err);
}

static td_status reply_buffered(td_request *request, unsigned status, td_view *view, td_error *err)
{
    td_crowd_note_answer();
    size_t length = td_view_length(view);
    void *bytes = malloc(length + 1);
    td_status result = bytes ? td_view_read(view, bytes, 0, length, err) : td_fail_memory(err);
    struct MHD_Response *response =
        result == TD_OK ? MHD_create_response_from_buffer(length, bytes, MHD_RESPMEM_MUST_FREE)
                        : NULL;
    if (!response)
        free(bytes);
    return result == TD_OK ? td_respond(request, status, response, err) : result;
}

static td_status reply_sendfile(td_request *request, unsigned status, const td_extent *extent,
                                uint64_t length, td_error *err)
{
    int fd = fcntl(extent->fd, F_DUPFD_CLOEXEC, 0); /* the response closes it */
    if (fd < 0)
        return td_fail_errno(err, errno, "cannot open %s", extent->file->name);
    struct MHD_Response *response =
        MHD_create_response_from_fd_at_offset64(length, fd, extent->offset);
    if (!response)
        close(fd);
    TD_TRY(td_respond(request, status, response, err));

    request->transfer =
        (td_transfer){.file = extent->file, .fd = fd, .socket = request->connection->socket};
    td_sendfile_monitor_add(request->service->monitor, &request->transfer);
    return TD_OK;
}

static size_t choose_room(const td_request *request, const td_view *view)
{
    size_t chunk = td_view_chunk_bytes(view);
    return td_min(td_view_length(view), td_memory_is_tight(request, chunk) ? FIRST_STEP : chunk);
}

/* Up to TD_SMALL_BYTES, one read and one send beat sendfile and its guard. Under TLS,
 * libmicrohttpd would read a file 4 KiB at a time. */
td_status td_respond_view(td_request *request, unsigned status, td_view *view, bool with_bytes,
                          td_error *err)
{
    if (!with_bytes)
        return reply_streamed(request, status, view, 1, false, err);

    uint64_t length = request->response_bytes = td_view_length(view);
    bool small = length <= TD_SMALL_BYTES;
    td_extent extent;
    const td_config *config = request->service->config;
    bool direct =
        !small && config->sendfile && !config->tls_cert && td_view_is_extent(&extent, view);
    size_t room = small || direct ? 0 : choose_room(request, view);
    td_view_cost cost = td_view_cost_of(view, room);
    td_status result =
        td_admit(request, cost.computes, room || cost.stages ? room + cost.memory : 0, err);
    if (result == TD_OK)
        result = td_view_prepare(view, err);
    if (result == TD_OK && cost.device != TD_DEVICE_AUTO)
        request->service->counters->conversions[cost.device]++;
    if (result == TD_OK && room)
        return reply_streamed(request, status, view, room,
                              cost.computes && cost.device != TD_DEVICE_CUDA, err);
    if (result == TD_OK)
        result = small ? reply_buffered(request, status, view, err)
                       : reply_sendfile(request, status, &extent, length, err);
    td_view_free(view);
    return result;
}
