/* The vector form of kernels/lora/reference.h, as a part of vector.h. Lanes are columns, so each
 * sum keeps its order. */
#pragma once

#include "kernels/lora/reference.h"

/* Each row has two registers of sums. AVX2 has 16 registers, and the other sets 32. */
enum { LORA_ROWS = LANES == 8 ? 6 : 8 };

TD_INLINE v_f32 load_as(const uint8_t *src, td_target type)
{
    return type == TD_TO_F32 ? load_f32(src) : type == TD_TO_F16 ? load_f16(src) : load_bf16(src);
}

/* STEP columns of a constant number of rows. */
TD_INLINE void add_lora_step(uint8_t *values, const td_lora_tile *t, const float *up,
                             const float *down, size_t rows, td_target type)
{
    v_pair sums[LORA_ROWS];
    TD_UNROLL(8)
    for (size_t i = 0; i < rows; i++)
        sums[i] = (v_pair){{0}, {0}};
    TD_UNROLL(2)
    for (size_t k = 0; k < t->rank; k++, down += TD_LORA_PANEL) {
        v_f32 low = load_f32((const uint8_t *)down),
              high = load_f32((const uint8_t *)(down + LANES));
        TD_UNROLL(8)
        for (size_t i = 0; i < rows; i++) {
            sums[i].low = multiply_add(up[i * t->rank + k], low, sums[i].low);
            sums[i].high = multiply_add(up[i * t->rank + k], high, sums[i].high);
        }
    }
    TD_UNROLL(8)
    for (size_t i = 0; i < rows; i++, values += t->pitch) {
        v_f32 low = load_as(values, type) + sums[i].low * t->scale;
        v_f32 high =
            load_as(values + LANES * TD_TARGET_BYTES(type), type) + sums[i].high * t->scale;
        store_step(values, (v_pair){with_one_nan(low), with_one_nan(high)}, type);
    }
}

TD_INLINE void add_lora_rows(const td_lora_tile *t, size_t row, size_t rows, size_t first,
                             size_t end, td_target type)
{
    for (size_t column = first; column < end; column += STEP)
        add_lora_step(t->values + row * t->pitch + column * TD_TARGET_BYTES(type), t,
                      t->up + row * t->rank, t->down + td_lora_column_at(t->left + column, t->rank),
                      rows, type);
}

TD_INLINE void add_lora(const td_lora_tile *tile, td_target type)
{
    td_lora_tile t = *tile; /* a copy, which the stores cannot alias */
    size_t head = -t.left % STEP, first = head < t.columns ? head : t.columns;
    size_t end = first + (t.columns - first) / STEP * STEP, row = 0;
    for (; row + LORA_ROWS <= t.rows; row += LORA_ROWS)
        add_lora_rows(&t, row, LORA_ROWS, first, end, type);
    for (; row + 2 <= t.rows; row += 2)
        add_lora_rows(&t, row, 2, first, end, type);
    if (row < t.rows)
        add_lora_rows(&t, row, 1, first, end, type);
    td_lora_add_columns(&t, 0, first, type);
    td_lora_add_columns(&t, end, t.columns, type);
}

TD_DEFINE_LORA_KERNELS(add_lora)
