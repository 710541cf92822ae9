#include "core/gpu/card.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "core/base/util.h"

enum {
    STREAMS = 8, /* the link to the GPU is full with fewer */
    ALIGNMENT = 256,
};

struct td_card {
    const td_cuda_driver *driver;
    int ordinal;
    void *pinned;
    td_heap memory;
    atomic_bool lost;

    pthread_mutex_t lock;
    pthread_cond_t released;
    td_cuda_stream *idle[STREAMS];
    size_t idle_count;
};

/* ---- Opening and closing ---- */

static td_cuda_error furnish(td_card *card, const td_heap *pinned)
{
    const td_cuda_driver *driver = card->driver;
    void *memory;
    td_cuda_error error = driver->device_new(&memory, pinned->bytes);
    if (!error && td_heap_init(&card->memory, memory, pinned->bytes, &(td_error){0}) != TD_OK)
        error = "out of host memory";
    for (; !error && card->idle_count < STREAMS; card->idle_count++)
        error = driver->stream_new(&card->idle[card->idle_count]);
    if (!error)
        error = driver->pin(pinned->start, pinned->bytes);
    card->pinned = error ? NULL : pinned->start;
    return error;
}

td_cuda_error td_card_open(td_card **card, const td_cuda_driver *driver, int ordinal,
                           const td_heap *pinned)
{
    td_card *made = malloc(sizeof *made);
    if (!made)
        return "out of host memory";
    *made = (td_card){driver, ordinal, .lock = PTHREAD_MUTEX_INITIALIZER,
                      .released = PTHREAD_COND_INITIALIZER};
    td_cuda_error error = driver->open(ordinal);
    if (error)
        free(made);
    else if ((error = furnish(made, pinned)))
        td_card_close(made);
    else
        *card = made;
    return error;
}

void td_card_close(td_card *card)
{
    card->driver->use(card->ordinal);
    if (card->pinned)
        card->driver->unpin(card->pinned);
    card->driver->close();
    td_heap_free(&card->memory);
    free(card);
}

bool td_card_is_lost(td_card *card)
{
    return card->lost;
}

/* ---- A task's calls ---- */

/* The stream and the GPU memory of one task. It remembers an error, and then makes no more calls.
 * Without a driver it makes none at all, and only counts the memory. */
typedef struct workspace {
    const td_cuda_driver *driver;
    td_cuda_stream *stream;
    uint8_t *memory;
    size_t used;
    td_cuda_error error;
} workspace;

#define CALL(w, call, ...) \
    ((w)->error =          \
         (w)->driver && !(w)->error ? (w)->driver->call((w)->stream, __VA_ARGS__) : (w)->error)

static uint8_t *reserve(workspace *w, size_t bytes)
{
    uint8_t *start = w->memory ? w->memory + w->used : NULL;
    w->used += td_ceil_div(bytes, ALIGNMENT) * ALIGNMENT;
    return start;
}

static void *upload(workspace *w, const void *host, size_t bytes)
{
    uint8_t *device = reserve(w, bytes);
    CALL(w, upload, device, host, bytes);
    return device;
}

static void queue_conversion(workspace *w, const td_task *task)
{
    const td_workload *work = &task->work;
    const td_dtype_info *type = &td_dtypes[work->from];
    size_t bytes = work->values * TD_TARGET_BYTES(work->to);
    td_cuda_job job = {reserve(w, bytes), NULL, work->from, work->to, (uint32_t)work->values};
    job.src = upload(w, task->src, work->values / type->block_elements * type->block_bytes);
    CALL(w, convert, job);
    CALL(w, download, task->dst, job.dst, bytes);
}

static void queue_decode(workspace *w, const td_task *task)
{
    size_t bytes = task->work.values * TD_TARGET_BYTES(task->work.to);
    td_area_job job = {reserve(w, bytes), .layout = task->input->layout, task->area, task->work.to};
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++) {
        if (!td_plane_exists(&job.layout.planes[id]))
            continue;
        const td_window *window = &task->input->windows[id];
        td_box box = td_window_for(&task->input->layout, id, task->area).box;
        size_t at = (box.line - window->box.line) * window->pitch + box.byte - window->box.byte;
        const uint8_t *lines =
            upload(w, window->data + at, (box.height - 1) * window->pitch + box.width);
        td_area_job_place(&job, id, box, lines, window->pitch);
        job.layout.planes[id].words_transposed = false; /* a window holds the lines themselves */
    }
    CALL(w, decode, &job);
    CALL(w, download, task->dst, job.dst, bytes);
}

/* The gaps between the tile's rows go there and back unchanged. */
static void queue_merge(workspace *w, const td_task *task)
{
    const td_lora_tile *host = &task->tile;
    size_t bytes = (host->rows - 1) * host->pitch + host->columns * TD_TARGET_BYTES(task->work.to);
    td_lora_tile tile = *host;
    tile.left = host->left % TD_LORA_PANEL;
    size_t columns = td_ceil_div(tile.left + tile.columns, TD_LORA_PANEL) * TD_LORA_PANEL;
    tile.values = upload(w, host->values, bytes);
    tile.up = upload(w, host->up, tile.rows * tile.rank * sizeof(float));
    tile.down = upload(w, host->down + (host->left - tile.left) * tile.rank,
                       columns * tile.rank * sizeof(float));
    CALL(w, merge, &tile, task->work.to);
    CALL(w, download, host->values, tile.values, bytes);
}

static void (*const queue[TD_WORK_KIND_COUNT])(workspace *, const td_task *) = {
    queue_conversion, queue_decode, queue_merge};

size_t td_card_bytes_for(const td_task *task)
{
    workspace counter = {0};
    queue[task->work.kind](&counter, task);
    return counter.used;
}

/* ---- Sharing the card ---- */

static workspace acquire(td_card *card, size_t bytes)
{
    workspace w = {.driver = card->driver};
    pthread_mutex_lock(&card->lock);
    while (!card->idle_count || !(w.memory = td_heap_take(&card->memory, bytes)))
        pthread_cond_wait(&card->released, &card->lock);
    w.stream = card->idle[--card->idle_count];
    pthread_mutex_unlock(&card->lock);
    return w;
}

static void release(td_card *card, const workspace *w)
{
    pthread_mutex_lock(&card->lock);
    td_heap_give_back(&card->memory, w->memory, w->used);
    card->idle[card->idle_count++] = w->stream;
    pthread_cond_broadcast(&card->released);
    pthread_mutex_unlock(&card->lock);
}

td_cuda_error td_card_run(td_card *card, const td_task *task)
{
    workspace w = acquire(card, td_card_bytes_for(task));
    w.error = card->driver->use(card->ordinal);
    queue[task->work.kind](&w, task);
    if (!w.error)
        w.error = card->driver->wait(w.stream);
    if (w.error && card->driver->recover(card->ordinal))
        card->lost = true;
    release(card, &w);
    return w.error;
}
