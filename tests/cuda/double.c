#include "tests/cuda/double.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CARDS = 2, MAX_QUEUED = 16 };

#define REQUIRE(condition)                                                            \
    do {                                                                              \
        if (!(condition)) {                                                           \
            fprintf(stderr, "CUDA was misused: %s needs %s\n", __func__, #condition); \
            abort();                                                                  \
        }                                                                             \
    } while (0)

typedef struct region {
    uint8_t *start;
    size_t bytes;
    bool on_device;
    struct region *next;
} region;

/* A kernel if `bytes` is 0, else a copy from job.src to job.dst. */
typedef struct work {
    td_cuda_job job;
    size_t bytes;
} work;

struct td_cuda_stream {
    work queue[MAX_QUEUED];
    size_t queued;
    td_cuda_stream *next;
};

double_state the_double;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static region *regions;
static td_cuda_stream *streams;
static int opened;
static bool lost;
static _Thread_local int current = -1;

double_state double_snapshot(void)
{
    pthread_mutex_lock(&lock);
    double_state copy = the_double;
    pthread_mutex_unlock(&lock);
    return copy;
}

static bool has_file(const char *name)
{
    const char *directory = getenv("TD_DOUBLE_FAULTS");
    char path[PATH_MAX];
    return directory && snprintf(path, sizeof path, "%s/%s", directory, name) > 0 &&
           access(path, F_OK) == 0;
}

static bool is_ordered(const char *fault)
{
    return has_file(fault) && !(gettid() == getpid() && has_file("other_threads"));
}

static td_cuda_error injected(const char *call)
{
    bool fails =
        the_double.failing && strcmp(the_double.failing, call) == 0 && the_double.spared-- == 0;
    if (fails)
        the_double.failing = NULL;
    fails |= is_ordered(call);
    lost |= fails && (the_double.sticky || has_file("sticky"));
    return lost ? "a sticky fault was injected" : fails ? "a fault was injected" : NULL;
}

/* Every call but open and use begins here, and ends in leave. */
static td_cuda_error enter(const char *call)
{
    pthread_mutex_lock(&lock);
    REQUIRE(the_double.is_open && current == opened);
    return injected(call);
}

static td_cuda_error leave(td_cuda_error error)
{
    pthread_mutex_unlock(&lock);
    return error;
}

static td_cuda_error open_device(td_cuda_card *card, int ordinal)
{
    pthread_mutex_lock(&lock);
    REQUIRE(!the_double.is_open);
    lost = false;
    td_cuda_error error = ordinal < CARDS ? injected("open") : "there is no GPU with that number";
    if (!error) {
        *card = (td_cuda_card){"Test double", 0, 0};
        the_double.is_open = true;
        current = opened = ordinal;
    }
    return leave(error);
}

static td_cuda_error use(int ordinal)
{
    pthread_mutex_lock(&lock);
    REQUIRE(the_double.is_open && ordinal == opened);
    current = ordinal;
    return leave(injected("use"));
}

static void close_device(void)
{
    enter("close");
    REQUIRE(!regions && !streams);
    the_double.is_open = false;
    leave(NULL);
}

static bool holds(const region *r, const uint8_t *start, size_t bytes)
{
    uintptr_t offset = (uintptr_t)start - (uintptr_t)r->start;
    return offset < r->bytes && bytes <= r->bytes - offset;
}

static bool is_allocated(const void *start, size_t bytes, bool on_device)
{
    for (const region *r = regions; r; r = r->next)
        if (holds(r, start, bytes))
            return r->on_device == on_device;
    return false;
}

static bool has_work_queued(const region *r)
{
    for (const td_cuda_stream *s = streams; s; s = s->next)
        for (const work *w = s->queue; w < s->queue + s->queued; w++)
            if (holds(r, w->job.dst, 1) || holds(r, w->job.src, 1))
                return true;
    return false;
}

static td_cuda_error region_new(void **memory, size_t bytes, bool on_device)
{
    td_cuda_error error = enter(on_device ? "device_new" : "pinned_new");
    if (error)
        return leave(error);
    region *r = malloc(sizeof *r);
    *memory = malloc(bytes);
    REQUIRE(r && *memory);
    *r = (region){memset(*memory, 0xA5, bytes), bytes, on_device, regions};
    regions = r;
    the_double.allocations++;
    *(on_device ? &the_double.device_bytes : &the_double.pinned_bytes) += bytes;
    if (the_double.device_bytes > the_double.most_device_bytes)
        the_double.most_device_bytes = the_double.device_bytes;
    return leave(NULL);
}

static void region_free(void *memory, bool on_device)
{
    enter("free");
    region **link = &regions;
    while (*link && (*link)->start != memory)
        link = &(*link)->next;
    region *r = *link;
    REQUIRE(r && r->on_device == on_device && !has_work_queued(r));
    *(on_device ? &the_double.device_bytes : &the_double.pinned_bytes) -= r->bytes;
    *link = r->next;
    free(memory);
    free(r);
    leave(NULL);
}

static td_cuda_error device_new(void **memory, size_t bytes)
{
    return region_new(memory, bytes, true);
}

static void device_free(void *memory)
{
    region_free(memory, true);
}

static td_cuda_error pinned_new(void **memory, size_t bytes)
{
    return region_new(memory, bytes, false);
}

static void pinned_free(void *memory)
{
    region_free(memory, false);
}

static td_cuda_error stream_new(td_cuda_stream **stream)
{
    td_cuda_error error = enter("stream_new");
    if (error)
        return leave(error);
    *stream = calloc(1, sizeof **stream);
    REQUIRE(*stream);
    (*stream)->next = streams;
    streams = *stream;
    return leave(NULL);
}

static void stream_free(td_cuda_stream *stream)
{
    enter("free");
    td_cuda_stream **link = &streams;
    while (*link && *link != stream)
        link = &(*link)->next;
    REQUIRE(*link && !stream->queued);
    *link = stream->next;
    free(stream);
    leave(NULL);
}

static void do_work(const work *w)
{
    if (w->bytes) {
        memcpy(w->job.dst, w->job.src, w->bytes);
        return;
    }
    run_kernel_on_host(w->job);
    if (the_double.tamper)
        the_double.tamper(w->job);
    if (w->job.from == TD_Q6_K && is_ordered("tamper"))
        w->job.dst[0] ^= 1;
}

static void drain(td_cuda_stream *stream)
{
    for (size_t i = 0; i < stream->queued && !lost; i++)
        do_work(&stream->queue[i]);
    the_double.busy_streams -= stream->queued > 0;
    stream->queued = 0;
}

static void enqueue(td_cuda_stream *stream, work w)
{
    REQUIRE(stream->queued < MAX_QUEUED);
    the_double.busy_streams += stream->queued == 0;
    if (the_double.busy_streams > the_double.most_busy_streams)
        the_double.most_busy_streams = the_double.busy_streams;
    stream->queue[stream->queued++] = w;
    if (the_double.eager)
        drain(stream);
}

static td_cuda_error copy(td_cuda_stream *stream, void *dst, const void *src, size_t bytes,
                          bool to_device)
{
    td_cuda_error error = enter(to_device ? "upload" : "download");
    REQUIRE(bytes && is_allocated(dst, bytes, to_device) && is_allocated(src, bytes, !to_device));
    if (!error)
        enqueue(stream, (work){{.dst = dst, .src = src}, bytes});
    return leave(error);
}

static td_cuda_error upload(td_cuda_stream *stream, void *device, const void *pinned, size_t bytes)
{
    return copy(stream, device, pinned, bytes, true);
}

static td_cuda_error download(td_cuda_stream *stream, void *pinned, const void *device,
                              size_t bytes)
{
    return copy(stream, pinned, device, bytes, false);
}

static td_cuda_error launch(td_cuda_stream *stream, td_cuda_job job)
{
    td_cuda_error error = enter("launch");
    const td_dtype_info *type = &td_dtypes[job.from];
    size_t blocks = job.elements / type->block_elements;
    REQUIRE(td_can_convert(job.from, job.to) && blocks && job.elements % type->block_elements == 0);
    REQUIRE(is_allocated(job.src, blocks * type->block_bytes, true));
    REQUIRE(is_allocated(job.dst, job.elements * TD_TARGET_BYTES(job.to), true));
    REQUIRE((uintptr_t)job.dst % 8 == 0);
    the_double.launches += !error;
    if (!error)
        enqueue(stream, (work){job, 0});
    return leave(error);
}

static td_cuda_error wait_for(td_cuda_stream *stream)
{
    td_cuda_error error = enter("wait");
    if (!error)
        drain(stream);
    return leave(error);
}

static td_cuda_error recover(int ordinal)
{
    current = ordinal;
    td_cuda_error error = enter("recover");
    for (td_cuda_stream *s = streams; s; s = s->next)
        drain(s);
    return leave(error);
}

const td_cuda_driver td_cuda = {
    .open = open_device,
    .use = use,
    .close = close_device,
    .stream_new = stream_new,
    .stream_free = stream_free,
    .device_new = device_new,
    .device_free = device_free,
    .pinned_new = pinned_new,
    .pinned_free = pinned_free,
    .upload = upload,
    .launch = launch,
    .download = download,
    .wait = wait_for,
    .recover = recover,
};
