/* How long work takes on each device, and so which should do it. Times are in nanoseconds. */
#pragma once

#include "core/gpu/card.h"

/* Of one task on the GPU. Its bytes are those that cross the link, in both directions. */
typedef struct td_gpu_time {
    double per_task, per_byte;
} td_gpu_time;

typedef struct td_calibration {
    /* On one core, for each value. A merge also takes `product` for each of its rank. */
    double convert[TD_DTYPE_COUNT][TD_TARGET_COUNT], decode, merge, product;
    /* The time that passes, and how much of it the calling thread spends on a core. */
    td_gpu_time elapsed[TD_WORK_KIND_COUNT], on_host[TD_WORK_KIND_COUNT];
} td_calibration;

/* Times the CPU, and assumes a common GPU, since opening one to time it is not yet worth while. */
td_status td_calibrate_cpu(td_calibration *calibration, const td_kernels *cpu, td_error *err);
td_status td_calibrate_gpu(td_calibration *calibration, td_card *card, td_heap *pinned,
                           size_t chunk_bytes, td_error *err);

double td_calibration_cpu_time(const td_calibration *calibration, const td_workload *work);
bool td_calibration_favours_gpu(const td_calibration *calibration, const td_workload *work,
                                unsigned idle_cores);
