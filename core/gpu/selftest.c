#include "core/gpu/selftest.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "core/base/util.h"

enum {
    CHECKED_ELEMENTS = 67 * TD_MAX_BLOCK_ELEMENTS, /* several thread blocks, the last one partial */
    TIMED_ELEMENTS = 64 * TD_MAX_BLOCK_ELEMENTS,
    MAX_ELEMENT_BYTES = 8,
    TIMINGS = 3,
};

/* The GPU is shared with whatever else runs on it, so it has to win clearly. */
static const double GPU_HANDICAP = 1.25;

void td_sample_anything(uint8_t *bytes, size_t length, uint64_t seed)
{
    for (size_t i = 0; i < length; i++) {
        seed = seed * 6364136223846793005u + 1442695040888963407u; /* Knuth's MMIX generator */
        bytes[i] = (uint8_t)(seed >> 56);
    }
}

void td_sample_ordinary(uint8_t *bytes, size_t length, uint64_t seed)
{
    td_sample_anything(bytes, length, seed);
    /* Whichever byte holds an exponent, it is then neither all zeros nor all ones. */
    for (size_t i = 0; i < length; i++)
        bytes[i] = 0x20 | (bytes[i] & 0x1F);
}

static td_status convert(td_accelerator *gpu, uint8_t *dst, const uint8_t *src, td_dtype from,
                         td_target to, size_t blocks, td_error *err)
{
    if (gpu->convert(gpu, dst, src, from, to, blocks))
        return TD_OK;
    return td_fail(err, TD_DEVICE_UNAVAILABLE, "it could not convert %s to %s",
                   td_dtypes[from].name, td_dtypes[td_target_dtype(to)].name);
}

typedef struct check {
    td_kernels plain_c;
    uint8_t src[CHECKED_ELEMENTS * MAX_ELEMENT_BYTES];
    uint8_t want[CHECKED_ELEMENTS * MAX_ELEMENT_BYTES], got[CHECKED_ELEMENTS * MAX_ELEMENT_BYTES];
} check;

static td_status check_one(check *c, td_accelerator *gpu, td_dtype from, td_target to,
                           td_error *err)
{
    size_t blocks = CHECKED_ELEMENTS / td_dtypes[from].block_elements;
    c->plain_c.convert[from][to](c->want, c->src, blocks);
    TD_TRY(convert(gpu, c->got, c->src, from, to, blocks, err));
    if (memcmp(c->got, c->want, blocks * td_converted_block_bytes(from, to)) == 0)
        return TD_OK;
    return td_fail(err, TD_DEVICE_UNAVAILABLE,
                   "it failed the self-check: its %s to %s differs from the CPU's",
                   td_dtypes[from].name, td_dtypes[td_target_dtype(to)].name);
}

td_status td_self_check(td_accelerator *gpu, td_error *err)
{
    check *c = malloc(sizeof *c);
    if (!c)
        return td_fail_memory(err);
    td_kernels_init(&c->plain_c, 1u << TD_ISA_SCALAR);
    td_sample_anything(c->src, sizeof c->src, 1);
    td_status status = TD_OK;
    for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++)
        for (td_target to = 0; to < TD_TARGET_COUNT && status == TD_OK; to++)
            if (td_can_convert(from, to))
                status = check_one(c, gpu, from, to, err);
    free(c);
    return status;
}

static double now_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static double cpu_per_block(td_convert_fn *kernel, uint8_t *dst, const uint8_t *src, size_t blocks)
{
    double best = INFINITY;
    for (int i = 0; i < TIMINGS; i++) {
        double start = now_ns(CLOCK_MONOTONIC);
        kernel(dst, src, blocks);
        best = fmin(best, now_ns(CLOCK_MONOTONIC) - start);
    }
    return best / (double)blocks;
}

static double bytes_moved(td_dtype from, td_target to, uint64_t blocks)
{
    return (double)blocks *
           (double)(td_dtypes[from].block_bytes + td_converted_block_bytes(from, to));
}

typedef struct timing {
    double bytes, elapsed, on_host;
} timing;

/* The GPU's time goes on copies and not on arithmetic, so timing one conversion is enough. */
static td_status time_gpu(timing *best, td_accelerator *gpu, uint8_t *dst, const uint8_t *src,
                          size_t dst_bytes, td_error *err)
{
    size_t blocks = td_ceil_div(dst_bytes, td_converted_block_bytes(TD_Q4_K, TD_TO_F32));
    *best = (timing){bytes_moved(TD_Q4_K, TD_TO_F32, blocks), INFINITY, INFINITY};
    for (int i = 0; i < TIMINGS; i++) {
        double start = now_ns(CLOCK_MONOTONIC), host_start = now_ns(CLOCK_THREAD_CPUTIME_ID);
        TD_TRY(convert(gpu, dst, src, TD_Q4_K, TD_TO_F32, blocks, err));
        best->on_host = fmin(best->on_host, now_ns(CLOCK_THREAD_CPUTIME_ID) - host_start);
        best->elapsed = fmin(best->elapsed, now_ns(CLOCK_MONOTONIC) - start);
    }
    return TD_OK;
}

static td_status measure(td_calibration *c, td_accelerator *gpu, const td_kernels *cpu,
                         uint8_t *dst, const uint8_t *src, td_error *err)
{
    timing large, small;
    TD_TRY(time_gpu(&large, gpu, dst, src, gpu->chunk_bytes, err));
    TD_TRY(time_gpu(&small, gpu, dst, src, 1, err));
    *c = (td_calibration){
        .chunk_bytes = gpu->chunk_bytes,
        .elapsed = {small.elapsed, fmax(large.elapsed - small.elapsed, 0) / large.bytes},
        .on_host = {small.on_host, fmax(large.on_host - small.on_host, 0) / large.bytes}};

    for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++)
        for (td_target to = 0; to < TD_TARGET_COUNT; to++)
            if (td_can_convert(from, to))
                c->cpu_per_block[from][to] =
                    cpu_per_block(cpu->convert[from][to], dst, src,
                                  TIMED_ELEMENTS / td_dtypes[from].block_elements);
    return TD_OK;
}

td_status td_calibrate(td_calibration *calibration, td_accelerator *gpu, const td_kernels *cpu,
                       td_error *err)
{
    size_t bytes = td_max(gpu->chunk_bytes, TIMED_ELEMENTS * MAX_ELEMENT_BYTES);
    uint8_t *buffers = aligned_alloc(64, 2 * bytes);
    if (!buffers)
        return td_fail_memory(err);
    td_sample_ordinary(buffers, bytes, 1);
    td_status status = measure(calibration, gpu, cpu, buffers + bytes, buffers, err);
    free(buffers);
    return status;
}

bool td_calibration_favours_gpu(const td_calibration *calibration, td_dtype from, td_target to,
                                uint64_t blocks, unsigned idle_cores)
{
    /* With idle cores, compare elapsed time. With none, compare the CPU time that each uses. */
    const td_cost *cost = idle_cores ? &calibration->elapsed : &calibration->on_host;
    size_t max_block_bytes =
        td_max(td_dtypes[from].block_bytes, td_converted_block_bytes(from, to));
    uint64_t calls = td_ceil_div(blocks, calibration->chunk_bytes / max_block_bytes);
    double gpu = (double)calls * cost->per_call + bytes_moved(from, to, blocks) * cost->per_byte;
    double cpu = (double)blocks * calibration->cpu_per_block[from][to];
    return gpu * GPU_HANDICAP < cpu / (double)td_max(idle_cores, 1);
}
