/* The CUDA accelerator. It opens the card when work calls for that, and closes it when idle. */
#pragma once

#include "core/pool/pool.h"
#include "kernels/cuda/driver.h"

enum { TD_CUDA_MIN_MEMORY = 2 << 20 };

typedef struct td_cuda_options {
    const td_cuda_driver *driver;
    int ordinal;
    uint64_t memory;       /* the cap on device memory; at least TD_CUDA_MIN_MEMORY */
    uint64_t idle_ms;      /* the card is closed when it has had no task for this long */
    const td_kernels *cpu; /* what the calibration compares the device with */
    bool checks_now;       /* open and check the card now, and not only when it is first needed */
} td_cuda_options;

/* The error's message names the device and says what failed. */
td_status td_cuda_new(td_accelerator **gpu, const td_cuda_options *options, td_error *err);

/* Does what --device asks, and logs the outcome. *gpu is NULL when the CPU is to do everything.
 * Only TD_DEVICE_CUDA can fail. */
td_status td_cuda_start(td_accelerator **gpu, const td_cuda_driver *driver, td_device wanted,
                        int ordinal, uint64_t memory, unsigned isa_mask, td_error *err);
