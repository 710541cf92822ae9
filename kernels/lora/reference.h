/* W + s * up * down, one element at a time. This defines the bits that every instruction set must
 * give. Each element has its own sum, so no choice of tiles or ranges can change it. */
#pragma once

#include <math.h>

#include "kernels/kernels.h"
#include "kernels/plain.h"

/* `down` is kept in panels of this many columns, so that a kernel reads it in order:
 *
 *   | row 0 of columns 0-31 | row 1 of them | ... | row 0 of columns 32-63 | ...
 *
 * For BF16 values, a panel's row has its even columns and then its odd ones. Two neighbours fill a
 * 32-bit lane, so they can then be widened and narrowed without moving between lanes. */
enum { TD_LORA_PANEL = 32 };

/* A rectangle of W, which is changed in place. */
struct td_lora_tile {
    uint8_t *values; /* at any alignment */
    size_t pitch;    /* in bytes */
    size_t rows, columns, rank;
    const float *up;   /* [rows][rank] */
    const float *down; /* in panels */
    size_t left;       /* the column of `down` that goes with the first of `values` */
    float scale;
};

/* Where a column of `down` begins. Its rows are TD_LORA_PANEL apart. */
TD_INLINE size_t td_lora_column_at(size_t column, size_t rank, td_target type)
{
    size_t i = column % TD_LORA_PANEL;
    return (column - i) * rank + (type == TD_TO_BF16 ? i / 2 + i % 2 * (TD_LORA_PANEL / 2) : i);
}

TD_INLINE void td_lora_add_one(const td_lora_tile *t, size_t row, size_t column, td_target type)
{
    const float *up = t->up + row * t->rank;
    const float *down = t->down + td_lora_column_at(t->left + column, t->rank, type);
    float sum = 0;
    for (size_t k = 0; k < t->rank; k++)
        sum = fmaf(up[k], down[k * TD_LORA_PANEL], sum);

    uint8_t *at = t->values + row * t->pitch + column * TD_TARGET_BYTES(type);
    float base = type == TD_TO_F32   ? td_read_f32(at)
                 : type == TD_TO_F16 ? td_read_f16(at)
                                     : td_read_bf16(at);
    float delta = t->scale * sum; /* rounded before it is added, as in PEFT */
    td_write_float(at, base + delta, type);
}

TD_INLINE void td_lora_add_columns(const td_lora_tile *t, size_t first, size_t end, td_target type)
{
    for (size_t row = 0; first < end && row < t->rows; row++)
        for (size_t column = first; column < end; column++)
            td_lora_add_one(t, row, column, type);
}
