/* The worker pool. A caller splits its work into jobs that write straight into its buffer, and runs
 * them itself while idle workers help. So nothing is queued for a client that has left, and small
 * work stays on the calling thread. */
#pragma once

#include "core/base/error.h"
#include "core/pool/accelerator.h"

typedef struct td_pool td_pool;

typedef enum td_device { TD_DEVICE_AUTO, TD_DEVICE_CPU, TD_DEVICE_CUDA, TD_DEVICE_COUNT } td_device;

extern const char *const td_device_names[TD_DEVICE_COUNT];

typedef struct td_conversion {
    td_dtype from;
    td_target to;
    td_device device;
} td_conversion;

/* 0 workers means one for each usable core. The pool owns the accelerator, which may be NULL. */
td_status td_pool_new(td_pool **pool, unsigned workers, unsigned isa_mask,
                      td_accelerator *accelerator, td_error *err);
/* Joins the workers, and only then frees the accelerator. No call may be under way. */
void td_pool_free(td_pool *pool);

unsigned td_pool_workers(const td_pool *pool);
const td_kernels *td_pool_kernels(const td_pool *pool);
td_accelerator *td_pool_accelerator(const td_pool *pool);

/* Calls job(context, i) for each i below count, in any order and thread, and waits for all. */
typedef void td_job_fn(void *context, size_t index);
void td_pool_run(td_pool *pool, td_job_fn *job, void *context, size_t count);

/* Fails when the device that a client asked for is not there. */
td_status td_pool_check_device(const td_pool *pool, td_device wanted, td_error *err);
/* Sets conversion->device to the CPU or the GPU, for this many blocks. Never to a lost GPU. */
void td_pool_choose_device(td_conversion *conversion, td_pool *pool, uint64_t blocks);
/* How much output to ask for at a time. */
size_t td_pool_chunk_bytes(const td_pool *pool, td_device device);
void td_pool_convert(td_pool *pool, td_conversion conversion, uint8_t *dst, const uint8_t *src,
                     size_t blocks);
