/* A td_cuda with two GPUs that exist only in host memory.
 *
 * It runs the real kernel source. Queued work is done as late as CUDA may do it, when its stream is
 * waited for, so a missing wait gives wrong bytes. What CUDA leaves undefined aborts: a thread
 * that has not chosen the device, memory of the wrong kind, an overrun, freeing what has work
 * queued, and closing with anything allocated.
 *
 * Another process steers it through files in the directory $TD_DOUBLE_FAULTS: a call fails while a
 * file has its name, that fault is sticky if there is also a file `sticky`, and a file `tamper`
 * makes Q6_K come out wrong. With a file `other_threads`, the main thread is spared all that. */
#pragma once

#include "kernels/cuda/driver.h"

typedef struct double_state {
    /* Set by tests, while no call is under way. */
    bool eager;          /* do work as early as CUDA may, when it is queued */
    const char *failing; /* a member of td_cuda_driver that fails once, */
    unsigned spared;     /* after this many calls that do not */
    bool sticky;
    void (*tamper)(td_cuda_job job); /* called after each kernel */

    /* Read by tests. */
    bool is_open;
    unsigned launches, allocations, busy_streams, most_busy_streams;
    size_t device_bytes, pinned_bytes, most_device_bytes;
} double_state;

extern double_state the_double;

/* A copy that is safe to take while other threads make calls. */
double_state double_snapshot(void);

/* Runs kernel.h on this thread, on host memory. */
void run_kernel_on_host(td_cuda_job job);
