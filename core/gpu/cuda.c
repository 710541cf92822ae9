#include "core/gpu/cuda.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/util.h"
#include "core/gpu/selftest.h"

enum {
    /* Four pieces can be under way: uploading, converting, downloading, and copied by the host. */
    PIPELINE_DEPTH = 4,
    IDLE_MS = 5 * 1000,
    /* After an error, `auto` avoids the GPU for this long, and no other error is logged. */
    QUIET_MS = 60 * 1000,
};

typedef struct cuda {
    td_accelerator base;
    const td_cuda_driver *driver;
    int ordinal;
    uint64_t capacity;
    td_cuda_card card;
    td_workspaces *workspaces;
    td_calibration calibration;
    bool serving;                /* the self-check and the calibration are done */
    td_cuda_error startup_error; /* the last error during those */
    atomic_bool lost;
    _Atomic uint64_t conversions, fallbacks, errors, quiet_until;
} cuda;

/* Waits until every stream is idle, or marks the device lost. Then counts and logs the error. */
static void handle_error(cuda *c, td_cuda_error error)
{
    bool newly_lost = c->driver->recover(c->ordinal) && !atomic_exchange(&c->lost, true);
    if (!c->serving) {
        c->startup_error = error;
        return;
    }
    uint64_t errors = ++c->errors, now = td_now_ms(), quiet_until = c->quiet_until;
    if (newly_lost)
        td_log("cuda:%d is lost: %s. The CPU converts everything until tensord is restarted",
               c->ordinal, error);
    else if (!c->lost && now >= quiet_until &&
             atomic_compare_exchange_strong(&c->quiet_until, &quiet_until, now + QUIET_MS))
        td_log("cuda:%d: %s (error %" PRIu64 "; /info counts them all). Answers are not affected",
               c->ordinal, error, errors);
}

/* One call of convert, cut into pieces. Piece i uses workspace i % depth. */
typedef struct pipeline {
    uint8_t *dst;
    const uint8_t *src;
    td_dtype from;
    td_target to;
    size_t in_bytes, out_bytes; /* of one block */
    size_t blocks, blocks_per_piece, pieces, depth;
    td_workspace *workspaces[PIPELINE_DEPTH];
} pipeline;

static size_t blocks_in_piece(const pipeline *p, size_t piece)
{
    return td_min(p->blocks_per_piece, p->blocks - piece * p->blocks_per_piece);
}

static uint8_t *output_half(void *buffer)
{
    return (uint8_t *)buffer + TD_PIECE_BYTES;
}

static td_cuda_error send_piece(const td_cuda_driver *driver, const pipeline *p, size_t piece)
{
    const td_workspace *workspace = p->workspaces[piece % p->depth];
    size_t blocks = blocks_in_piece(p, piece);
    td_cuda_job job = {output_half(workspace->device), workspace->device, p->from, p->to,
                       (uint32_t)blocks * td_dtypes[p->from].block_elements};
    memcpy(workspace->pinned, p->src + piece * p->blocks_per_piece * p->in_bytes,
           blocks * p->in_bytes);
    td_cuda_error error = driver->upload(workspace->stream, workspace->device, workspace->pinned,
                                         blocks * p->in_bytes);
    if (!error)
        error = driver->launch(workspace->stream, job);
    if (!error)
        error = driver->download(workspace->stream, output_half(workspace->pinned), job.dst,
                                 blocks * p->out_bytes);
    return error;
}

static td_cuda_error collect_piece(const td_cuda_driver *driver, const pipeline *p, size_t piece)
{
    const td_workspace *workspace = p->workspaces[piece % p->depth];
    td_cuda_error error = driver->wait(workspace->stream);
    if (!error)
        memcpy(p->dst + piece * p->blocks_per_piece * p->out_bytes, output_half(workspace->pinned),
               blocks_in_piece(p, piece) * p->out_bytes);
    return error;
}

/* Waits for the first workspace, and acquires more only if that needs no waiting. */
static td_cuda_error acquire_workspaces(cuda *c, pipeline *p)
{
    for (; p->depth < td_min(p->pieces, PIPELINE_DEPTH); p->depth++) {
        td_cuda_error error =
            td_workspaces_acquire(&p->workspaces[p->depth], c->workspaces, p->depth == 0);
        if (error && p->depth == 0)
            return error;
        if (error)
            handle_error(c, error);
        if (!p->workspaces[p->depth])
            break;
    }
    return NULL;
}

static bool run_pipeline(cuda *c, pipeline *p)
{
    td_cuda_error error = c->driver->use(c->ordinal);
    if (!error)
        error = acquire_workspaces(c, p);
    for (size_t sent = 0, collected = 0; !error && collected < p->pieces;) {
        if (sent < p->pieces && sent - collected < p->depth)
            error = send_piece(c->driver, p, sent++);
        else
            error = collect_piece(c->driver, p, collected++);
    }
    if (error)
        handle_error(c, error);
    for (size_t i = 0; i < p->depth; i++)
        td_workspaces_release(c->workspaces, p->workspaces[i]);
    return !error;
}

static bool convert(td_accelerator *self, uint8_t *dst, const uint8_t *src, td_dtype from,
                    td_target to, size_t blocks)
{
    cuda *c = (cuda *)self;
    pipeline p = {.dst = dst,
                  .src = src,
                  .from = from,
                  .to = to,
                  .in_bytes = td_dtypes[from].block_bytes,
                  .out_bytes = td_converted_block_bytes(from, to),
                  .blocks = blocks};
    p.blocks_per_piece = TD_PIECE_BYTES / td_max(p.in_bytes, p.out_bytes);
    p.pieces = td_ceil_div(blocks, p.blocks_per_piece);
    bool done = !c->lost && run_pipeline(c, &p);
    atomic_fetch_add(done ? &c->conversions : &c->fallbacks, c->serving);
    return done;
}

static bool helps(td_accelerator *self, td_dtype from, td_target to, uint64_t blocks,
                  unsigned idle_cores)
{
    cuda *c = (cuda *)self;
    return td_calibration_favours_gpu(&c->calibration, from, to, blocks, idle_cores) && !c->lost &&
           td_now_ms() >= c->quiet_until && !td_workspaces_all_in_use(c->workspaces);
}

static td_accelerator_usage usage(td_accelerator *self)
{
    cuda *c = (cuda *)self;
    return (td_accelerator_usage){.name = c->card.name,
                                  .ordinal = c->ordinal,
                                  .lost = c->lost,
                                  .bytes = td_workspaces_bytes(c->workspaces),
                                  .capacity = c->capacity,
                                  .conversions = c->conversions,
                                  .fallbacks = c->fallbacks,
                                  .errors = c->errors};
}

static void cuda_free(td_accelerator *self)
{
    cuda *c = (cuda *)self;
    td_workspaces_free(c->workspaces);
    c->driver->use(c->ordinal);
    c->driver->close();
    free(c);
}

static td_status prepare(cuda *c, const td_cuda_options *options, td_error *err)
{
    TD_TRY(td_workspaces_new(&c->workspaces, c->driver, c->ordinal, c->capacity, options->idle_ms,
                             err));
    td_status status = td_self_check(&c->base, err);
    if (status == TD_OK)
        status = td_calibrate(&c->calibration, &c->base, options->cpu, err);
    if (status != TD_OK && c->startup_error)
        return td_fail(err, status, "%s: %s", err->message, c->startup_error);
    td_workspaces_trim(c->workspaces);
    c->serving = true;
    return status;
}

td_status td_cuda_new(td_accelerator **gpu, const td_cuda_options *options, td_error *err)
{
    cuda *c = malloc(sizeof *c);
    if (!c)
        return td_fail_memory(err);
    *c = (cuda){.base = {PIPELINE_DEPTH * TD_PIECE_BYTES, helps, convert, usage, cuda_free},
                .driver = options->driver,
                .ordinal = options->ordinal,
                .capacity = options->memory};
    td_cuda_error error = c->driver->open(&c->card, c->ordinal);
    if (error) {
        free(c);
        return td_fail(err, TD_DEVICE_UNAVAILABLE, "cannot use cuda:%d: %s", options->ordinal,
                       error);
    }
    if (prepare(c, options, err) != TD_OK) {
        td_error_context(err, "cannot use cuda:%d (%s, sm_%d%d)", c->ordinal, c->card.name,
                         c->card.major, c->card.minor);
        cuda_free(&c->base);
        return err->code;
    }
    *gpu = &c->base;
    return TD_OK;
}

td_status td_cuda_start(td_accelerator **gpu, const td_cuda_driver *driver, td_device wanted,
                        int ordinal, uint64_t memory, unsigned isa_mask, td_error *err)
{
    *gpu = NULL;
    if (wanted == TD_DEVICE_CPU)
        return TD_OK;
    td_kernels cpu;
    td_kernels_init(&cpu, isa_mask);
    td_cuda_options options = {driver, ordinal, memory, IDLE_MS, &cpu};
    if (td_cuda_new(gpu, &options, err) == TD_OK) {
        const td_cuda_card *card = &((cuda *)*gpu)->card;
        td_log("using cuda:%d (%s, sm_%d%d), which passed the self-check", ordinal, card->name,
               card->major, card->minor);
    } else if (wanted == TD_DEVICE_AUTO) {
        td_log("converting on the CPU; %s", err->message);
    } else {
        return td_fail(err, TD_DEVICE_UNAVAILABLE, "%s. To serve without it, use --device cpu",
                       err->message);
    }
    return TD_OK;
}
