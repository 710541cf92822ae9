/* Runs every conversion through the pool on a GPU, compares it with plain C, and times it beside
 * the CPU. Usage: cuda_parity [GPU [KIB]], for KIB of data in each conversion. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/text.h"
#include "core/base/util.h"
#include "core/gpu/cuda.h"
#include "core/gpu/selftest.h"

enum {
    CALLERS = 4,
    MEMORY = 6 * TD_WORKSPACE_BYTES, /* so that the callers compete for it */
    IDLE_MS = 200,                   /* so that some is freed while the rest is in use */
    TIMINGS = 3,
};

typedef struct rig {
    td_pool *pool;
    td_kernels plain_c;
    size_t bytes; /* of each buffer */
    uint8_t *anything, *ordinary, *want, *got;
} rig;

typedef struct task {
    td_pool *pool;
    td_conversion conversion;
    uint8_t *dst;
    const uint8_t *src;
    size_t blocks;
} task;

static size_t widest_block(td_dtype from, td_target to)
{
    return td_max(td_dtypes[from].block_bytes, td_converted_block_bytes(from, to));
}

static task part_of(task whole, size_t first, size_t most)
{
    whole.dst += first * td_converted_block_bytes(whole.conversion.from, whole.conversion.to);
    whole.src += first * td_dtypes[whole.conversion.from].block_bytes;
    whole.blocks = td_min(most, whole.blocks - first);
    return whole;
}

/* A chunk at a time, as the server does. */
static void *run(void *argument)
{
    const task *t = argument;
    size_t step = td_pool_chunk_bytes(t->pool, t->conversion.device) /
                  widest_block(t->conversion.from, t->conversion.to);
    for (size_t first = 0; first < t->blocks; first += step) {
        task chunk = part_of(*t, first, step);
        td_pool_convert(t->pool, t->conversion, chunk.dst, chunk.src, chunk.blocks);
    }
    return NULL;
}

static void run_on_threads(task whole)
{
    task parts[CALLERS];
    pthread_t threads[CALLERS];
    size_t share = td_ceil_div(whole.blocks, CALLERS);
    for (size_t i = 0; i < CALLERS; i++) {
        parts[i] = part_of(whole, td_min(i * share, whole.blocks), share);
        if (pthread_create(&threads[i], NULL, run, &parts[i])) {
            fprintf(stderr, "cannot start a thread\n");
            exit(1);
        }
    }
    for (size_t i = 0; i < CALLERS; i++)
        pthread_join(threads[i], NULL);
}

static bool is_exact(const rig *r, task t)
{
    size_t bytes = t.blocks * td_converted_block_bytes(t.conversion.from, t.conversion.to);
    r->plain_c.convert[t.conversion.from][t.conversion.to](r->want, t.src, t.blocks);
    memset(t.dst, 0xA5, bytes);
    run_on_threads(t);
    return memcmp(t.dst, r->want, bytes) == 0;
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static double giga_elements_a_second(task t, td_device device)
{
    double best = INFINITY;
    t.conversion.device = device;
    for (int i = 0; i < TIMINGS; i++) {
        double start = seconds();
        run(&t);
        best = fmin(best, seconds() - start);
    }
    return (double)t.blocks * td_dtypes[t.conversion.from].block_elements / best / 1e9;
}

static bool report(const rig *r, td_dtype from, td_target to)
{
    size_t blocks = r->bytes / widest_block(from, to) - 1; /* so that the last tile is partial */
    task t = {r->pool, {from, to, TD_DEVICE_CUDA}, r->got, r->anything, blocks};
    bool exact = is_exact(r, t);
    t.src = r->ordinary;
    exact &= is_exact(r, t);
    td_conversion chosen = {from, to, TD_DEVICE_AUTO};
    td_pool_choose_device(&chosen, r->pool, blocks);
    printf("%-12s %-5s %-7s %7.2f %7.2f  %s\n", td_dtypes[from].name,
           td_dtypes[td_target_dtype(to)].name, exact ? "same" : "DIFFER",
           giga_elements_a_second(t, TD_DEVICE_CUDA), giga_elements_a_second(t, TD_DEVICE_CPU),
           td_device_names[chosen.device]);
    return exact;
}

static bool report_all(const rig *r)
{
    td_accelerator *gpu = td_pool_accelerator(r->pool);
    unsigned count = 0, wrong = 0;
    printf("%s, beside %u %s workers; %zu KiB a conversion; Gelem/s, best of %d\n\n",
           gpu->usage(gpu).name, td_pool_workers(r->pool),
           td_isa_names[td_pool_kernels(r->pool)->isa], r->bytes / 1024, TIMINGS);
    printf("%-12s %-5s %-7s %7s %7s  %s\n", "from", "to", "bytes", "cuda", "cpu", "auto");
    for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++) {
        for (td_target to = 0; to < TD_TARGET_COUNT; to++) {
            if (td_can_convert(from, to)) {
                count++;
                wrong += !report(r, from, to);
            }
        }
    }
    /* After an error the CPU supplies the bytes, and their being right proves nothing. */
    td_accelerator_usage usage = gpu->usage(gpu);
    bool passed = !wrong && !usage.errors && !usage.fallbacks;
    printf("\n%s on %s: %u of %u conversions differ; %ju CUDA errors\n",
           passed ? "PASSED" : "FAILED", usage.name, wrong, count, (uintmax_t)usage.errors);
    return passed;
}

static td_status prepare(rig *r, int ordinal, td_error *err)
{
    td_accelerator *gpu;
    td_kernels cpu;
    td_kernels_init(&cpu, ~0u);
    uint64_t start = td_now_ms();
    TD_TRY(td_cuda_new(&gpu, &(td_cuda_options){&td_cuda, ordinal, MEMORY, IDLE_MS, &cpu}, err));
    printf("opened, checked and calibrated in %ju ms\n", (uintmax_t)(td_now_ms() - start));
    TD_TRY(td_pool_new(&r->pool, 0, ~0u, gpu, err));
    r->anything = aligned_alloc(64, 4 * r->bytes);
    if (!r->anything)
        return td_fail_memory(err);
    r->ordinary = r->anything + r->bytes;
    r->want = r->ordinary + r->bytes;
    r->got = r->want + r->bytes;
    td_sample_anything(r->anything, r->bytes, 2);
    td_sample_ordinary(r->ordinary, r->bytes, 3);
    td_kernels_init(&r->plain_c, 1u << TD_ISA_SCALAR);
    return TD_OK;
}

int main(int argc, char **argv)
{
    uint64_t ordinal = 0, kib = 32 * 1024;
    if (argc > 3 || (argc > 1 && !td_parse_u64(&ordinal, td_text_of(argv[1]))) ||
        (argc > 2 && !td_parse_u64(&kib, td_text_of(argv[2]))) || ordinal > INT32_MAX || kib < 4 ||
        kib > 1024 * 1024) {
        fprintf(stderr, "usage: %s [GPU [KIB]], with KIB from 4 to 1048576\n", argv[0]);
        return 2;
    }
    rig r = {.bytes = kib * 1024};
    td_error err;
    td_status status = prepare(&r, (int)ordinal, &err);
    if (status != TD_OK)
        printf("FAILED: %s\n", err.message);
    bool passed = status == TD_OK && report_all(&r);
    td_pool_free(r.pool);
    free(r.anything);
    return !passed;
}
