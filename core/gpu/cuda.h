/* The CUDA accelerator. */
#pragma once

#include "core/gpu/workspaces.h"
#include "core/pool/pool.h"

typedef struct td_cuda_options {
    const td_cuda_driver *driver;
    int ordinal;
    uint64_t memory;       /* the cap on device memory; at least TD_WORKSPACE_BYTES */
    uint64_t idle_ms;      /* memory unused for this long is freed */
    const td_kernels *cpu; /* what the calibration compares the device with */
} td_cuda_options;

/* Opens, checks and calibrates the device. The error's message names it and says what failed. */
td_status td_cuda_new(td_accelerator **gpu, const td_cuda_options *options, td_error *err);

/* Does what --device asks, and logs the outcome. *gpu is NULL when the CPU is to do everything.
 * Only TD_DEVICE_CUDA can fail. */
td_status td_cuda_start(td_accelerator **gpu, const td_cuda_driver *driver, td_device wanted,
                        int ordinal, uint64_t memory, unsigned isa_mask, td_error *err);
