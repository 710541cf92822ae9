#include "core/gpu/calibration.h"

#include <math.h>
#include <time.h>

#include "core/base/scratch.h"
#include "core/base/util.h"
#include "core/gpu/samples.h"

enum { CPU_SAMPLE_BYTES = 48 * 1024, CPU_TIMINGS = 3, GPU_TIMINGS = 8, TIMED_RANK = 16 };

/* The GPU is shared with whatever else runs on it, so it has to win clearly. */
static const double GPU_HANDICAP = 1.25;
/* About what PCIe 4 gives. */
static const td_gpu_time ASSUMED_ELAPSED = {60e3, 0.045}, ASSUMED_ON_HOST = {40e3, 0};

static double now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

/* A quantized weight is taken for a byte a value, and a merge's factors for nothing. */
static double bytes_moved(const td_workload *work)
{
    const td_dtype_info *type = &td_dtypes[work->from];
    double out = (double)TD_TARGET_BYTES(work->to);
    double in = work->kind == TD_WORK_CONVERT ? (double)type->block_bytes / type->block_elements
                : work->kind == TD_WORK_MERGE ? out
                                              : 1;
    return (double)work->values * (in + out);
}

/* Room for a sample's source, which this fills, and then for its result. */
static td_status reserve_samples(td_scratch *memory, size_t bytes, td_error *err)
{
    TD_TRY(td_scratch_reserve(memory, 2 * td_sample_room(bytes), err));
    td_sample_ordinary(memory->data, td_sample_room(bytes), 1);
    return TD_OK;
}

/* ---- The CPU ---- */

static double time_per_value(const td_sample *sample, uint8_t *dst, const td_kernels *cpu)
{
    double best = INFINITY;
    for (int i = 0; i < CPU_TIMINGS; i++) {
        td_task task = td_sample_task(sample, dst);
        double start = now(CLOCK_MONOTONIC);
        td_task_run(&task, cpu);
        best = fmin(best, now(CLOCK_MONOTONIC) - start);
    }
    return best / (double)sample->task.work.values;
}

td_status td_calibrate_cpu(td_calibration *c, const td_kernels *cpu, td_error *err)
{
    td_scratch memory = {0};
    TD_TRY(reserve_samples(&memory, CPU_SAMPLE_BYTES, err));
    *c = (td_calibration){0};
    for (td_work_kind kind = 0; kind < TD_WORK_KIND_COUNT; kind++) {
        c->elapsed[kind] = ASSUMED_ELAPSED;
        c->on_host[kind] = ASSUMED_ON_HOST;
    }

    td_sample sample;
    const td_workload *work = &sample.task.work;
    for (size_t number = 0; td_sample_next(&sample, &number, memory.data, CPU_SAMPLE_BYTES);) {
        if (work->kind != TD_WORK_CONVERT && work->to != TD_TO_BF16)
            continue;
        double time = time_per_value(&sample, memory.data + td_sample_room(CPU_SAMPLE_BYTES), cpu);
        if (work->kind == TD_WORK_CONVERT)
            c->convert[work->from][work->to] = time;
        else if (work->kind == TD_WORK_DECODE) /* the first, GPTQ, stands for them all */
            c->decode = c->decode > 0 ? c->decode : time;
        else if (work->rank == 1)
            c->merge = time;
        else
            c->product = time / work->rank;
    }
    td_scratch_free(&memory);
    return TD_OK;
}

double td_calibration_cpu_time(const td_calibration *c, const td_workload *work)
{
    double each = work->kind == TD_WORK_CONVERT  ? c->convert[work->from][work->to]
                  : work->kind == TD_WORK_DECODE ? c->decode
                                                 : c->merge + c->product * work->rank;
    return each * (double)work->values;
}

/* ---- The GPU ---- */

typedef struct timing {
    double bytes, elapsed, on_host;
} timing;

static bool stands_for(const td_workload *work, td_work_kind kind)
{
    return work->kind == kind && work->to == TD_TO_BF16 &&
           (kind != TD_WORK_CONVERT || work->from == TD_Q4_K) &&
           (kind != TD_WORK_MERGE || work->rank == TIMED_RANK);
}

static td_status time_gpu(timing *best, td_card *card, td_work_kind kind, const td_scratch *memory,
                          size_t bytes, td_error *err)
{
    td_sample sample;
    size_t number = 0;
    while (td_sample_next(&sample, &number, memory->data, bytes) &&
           !stands_for(&sample.task.work, kind))
        continue;
    td_task task = td_sample_task(&sample, memory->data + memory->size / 2);
    *best = (timing){bytes_moved(&task.work), INFINITY, INFINITY};
    for (int i = 0; i < GPU_TIMINGS; i++) {
        double start = now(CLOCK_MONOTONIC), host_start = now(CLOCK_THREAD_CPUTIME_ID);
        td_cuda_error error = td_card_run(card, &task);
        if (error)
            return td_fail(err, TD_DEVICE_UNAVAILABLE, "its %s failed: %s", sample.name, error);
        best->on_host = fmin(best->on_host, now(CLOCK_THREAD_CPUTIME_ID) - host_start);
        best->elapsed = fmin(best->elapsed, now(CLOCK_MONOTONIC) - start);
    }
    return TD_OK;
}

static td_status time_kinds(td_calibration *c, td_card *card, const td_scratch *memory,
                            size_t chunk_bytes, td_error *err)
{
    for (td_work_kind kind = 0; kind < TD_WORK_KIND_COUNT; kind++) {
        timing large, small;
        TD_TRY(time_gpu(&large, card, kind, memory, chunk_bytes, err));
        TD_TRY(time_gpu(&small, card, kind, memory, 0, err));
        c->elapsed[kind] =
            (td_gpu_time){small.elapsed, fmax(large.elapsed - small.elapsed, 0) / large.bytes};
        c->on_host[kind] =
            (td_gpu_time){small.on_host, fmax(large.on_host - small.on_host, 0) / large.bytes};
    }
    return TD_OK;
}

td_status td_calibrate_gpu(td_calibration *c, td_card *card, td_heap *pinned, size_t chunk_bytes,
                           td_error *err)
{
    td_scratch memory = {.heap = pinned};
    TD_TRY(reserve_samples(&memory, chunk_bytes, err));
    td_status status = time_kinds(c, card, &memory, chunk_bytes, err);
    td_scratch_free(&memory);
    return status;
}

bool td_calibration_favours_gpu(const td_calibration *c, const td_workload *work,
                                unsigned idle_cores)
{
    /* With idle cores, compare elapsed time. With none, compare the CPU time that each uses. */
    td_gpu_time time = idle_cores ? c->elapsed[work->kind] : c->on_host[work->kind];
    double gpu = time.per_task + bytes_moved(work) * time.per_byte;
    return gpu * GPU_HANDICAP < td_calibration_cpu_time(c, work) / (double)td_max(idle_cores, 1);
}
