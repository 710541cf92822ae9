/* Burn's quantized tensors:
 *
 *   | codes | a scale for each block | an optional scale for the whole tensor |
 *           ^ scales_start
 */
#pragma once

#include "core/formats/burnpack/cbor_reader.h"

enum { TD_QFLOAT_BLOCK_AXES = 5 };

typedef enum td_qfloat_number {
    TD_QFLOAT_INTEGER,
    TD_QFLOAT_E2M1,
    TD_QFLOAT_E4M3,
    TD_QFLOAT_E5M2,
    TD_QFLOAT_E8M0,
    TD_QFLOAT_F16,
    TD_QFLOAT_BF16,
    TD_QFLOAT_F32,
} td_qfloat_number;

/* The `detail` of a packed tensor. A line is a run of the last axis. */
typedef struct td_qfloat {
    td_qfloat_number code, scale;
    unsigned code_bits, scale_bytes; /* as stored */
    uint64_t line_codes;             /* with any padding */
    uint64_t scales_start;           /* from the tensor's offset */
    bool has_blocks, has_global_scale;
    uint8_t block[TD_QFLOAT_BLOCK_AXES]; /* extents, innermost first */
} td_qfloat;

static inline uint64_t td_qfloat_extent(const td_qfloat *q, size_t axis_from_end)
{
    return axis_from_end < TD_QFLOAT_BLOCK_AXES ? q->block[axis_from_end] : 1;
}

static inline uint64_t td_qfloat_line_length(const td_tensor_spec *tensor)
{
    return tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
}

/* Returns NULL, or why the tensor cannot be decoded with certainty. */
const char *td_qfloat_plan(td_qfloat *q, td_cbor scheme, const td_tensor_spec *tensor);

td_status td_qfloat_read_values(float *dst, td_cursor *in, const td_tensor_spec *tensor,
                                uint64_t first, size_t count, td_error *err);
