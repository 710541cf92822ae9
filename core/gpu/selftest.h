/* The start-up checks of an accelerator: that its bytes are right, and when it beats the CPU. */
#pragma once

#include "core/base/error.h"
#include "core/pool/accelerator.h"

/* Seeded random bytes. As any type, they hold NaNs, subnormals and values that overflow. */
void td_sample_anything(uint8_t *bytes, size_t length, uint64_t seed);
/* The same without such values. Real weights lack them, and a CPU is slower on them. */
void td_sample_ordinary(uint8_t *bytes, size_t length, uint64_t seed);

/* Runs every conversion on a sample, and fails unless the bytes are those of plain C. */
td_status td_self_check(td_accelerator *gpu, td_error *err);

/* Nanoseconds for one call of convert, counting the bytes of input and output together. */
typedef struct td_cost {
    double per_call, per_byte;
} td_cost;

typedef struct td_calibration {
    size_t chunk_bytes;
    td_cost elapsed, on_host; /* the second is the calling thread's own processor time */
    double cpu_per_block[TD_DTYPE_COUNT][TD_TARGET_COUNT]; /* on one core */
} td_calibration;

td_status td_calibrate(td_calibration *calibration, td_accelerator *gpu, const td_kernels *cpu,
                       td_error *err);
bool td_calibration_favours_gpu(const td_calibration *calibration, td_dtype from, td_target to,
                                uint64_t blocks, unsigned idle_cores);
