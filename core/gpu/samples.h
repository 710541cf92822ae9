/* A task of every kind that the GPU has code for, over random bytes: each conversion, a layout with
 * each feature of the quantization schemes, and merges. */
#pragma once

#include "core/pool/task.h"

enum {
    TD_SAMPLE_COLUMNS = 1061, /* a prime, so that groups, panels and tiles all end in a part */
    TD_SAMPLE_MAX_RANK = 128,
};

/* Seeded random bytes. As any type, they hold NaNs, subnormals and values that overflow. */
void td_sample_anything(uint8_t *bytes, size_t length, uint64_t seed);
/* The same with floats near 1, in whose sums every rounding shows. */
void td_sample_ordinary(uint8_t *bytes, size_t length, uint64_t seed);

/* It points into itself, and so cannot be moved. */
typedef struct td_sample {
    char name[64];
    td_task task;
    const uint8_t *source;
    td_quant_input input;
    uint32_t groups[TD_SAMPLE_COLUMNS];
} td_sample;

/* Steps through all the samples, from a zeroed *number on, and returns false after the last. Each
 * has as many values as make `bytes` of input or output, but a row at least. */
bool td_sample_next(td_sample *sample, size_t *number, const uint8_t *source, size_t bytes);
/* The length that `source`, which is aligned to a float, and each `dst` below must have. */
size_t td_sample_room(size_t bytes);

/* The task, writing to dst. For a merge, this puts the base's values there. */
td_task td_sample_task(const td_sample *sample, uint8_t *dst);
size_t td_task_output_bytes(const td_task *task);
/* Runs a sample's task on this thread. */
void td_task_run(const td_task *task, const td_kernels *kernels);
