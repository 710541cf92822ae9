/* Every CUDA call that the daemon makes. driver.cu implements them, or absent.c without nvcc. */
#pragma once

#include "kernels/kernels.h"

TD_BEGIN_C

/* NULL for success, else a static phrase that says what went wrong. */
typedef const char *td_cuda_error;

typedef struct td_cuda_stream td_cuda_stream;

typedef struct td_cuda_card {
    char name[256];
    int major, minor; /* its compute capability */
} td_cuda_card;

/* dst and src are device memory. dst is aligned to its elements, and those fill one or more
 * whole blocks. */
typedef struct td_cuda_job {
    uint8_t *dst;
    const uint8_t *src;
    td_dtype from;
    td_target to;
    uint32_t elements;
} td_cuda_job;

typedef struct td_cuda_driver {
    td_cuda_error (*open)(td_cuda_card *card, int ordinal);
    /* CUDA's current device belongs to the thread, so each calls this before any call below. */
    td_cuda_error (*use)(int ordinal);
    /* Releases the device. No other thread may be using it. */
    void (*close)(void);

    td_cuda_error (*stream_new)(td_cuda_stream **stream);
    void (*stream_free)(td_cuda_stream *stream);
    td_cuda_error (*device_new)(void **memory, size_t bytes);
    void (*device_free)(void *memory);
    td_cuda_error (*pinned_new)(void **memory, size_t bytes);
    void (*pinned_free)(void *memory);

    /* These three only queue. A stream does its work in order, at any time until wait returns. */
    td_cuda_error (*upload)(td_cuda_stream *stream, void *device, const void *pinned, size_t bytes);
    td_cuda_error (*launch)(td_cuda_stream *stream, td_cuda_job job);
    td_cuda_error (*download)(td_cuda_stream *stream, void *pinned, const void *device,
                              size_t bytes);
    td_cuda_error (*wait)(td_cuda_stream *stream);

    /* After an error: waits for every stream. If this fails too, the error is one that CUDA calls
     * sticky, and the process cannot use the device again. */
    td_cuda_error (*recover)(int ordinal);
} td_cuda_driver;

extern const td_cuda_driver td_cuda;

TD_END_C
