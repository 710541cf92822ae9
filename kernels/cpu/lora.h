/* The vector form of kernels/lora/reference.h, as a part of vector.h. Lanes are columns, so each
 * sum keeps its order. */
#pragma once

#include "kernels/lora/reference.h"

/* Each row has two registers of sums. AVX2 has 16 registers, and the other sets 32. */
enum { LORA_ROWS = LANES == 8 ? 6 : 8 };

/* The first half of STEP values and the second; for BF16, the even ones and the odd. */
TD_INLINE v_pair load_base(const uint8_t *src, td_target type)
{
    if (type == TD_TO_F32)
        return (v_pair){load_f32(src), load_f32(src + sizeof(v_f32))};
    if (type == TD_TO_F16)
        return (v_pair){load_f16(src), load_f16(src + sizeof(v_f32) / 2)};
    v_u32 bits = (v_u32)load_f32(src);
    return (v_pair){(v_f32)(bits << 16), (v_f32)(bits & 0xFFFF0000u)};
}

TD_INLINE void store_merged(uint8_t *dst, v_pair values, td_target type)
{
    v_u32 bits = round_to_bf16(values.low) >> 16 | (round_to_bf16(values.high) & 0xFFFF0000u);
    if (type == TD_TO_BF16)
        memcpy(dst, &bits, sizeof bits);
    else
        store_step(dst, values, type);
}

/* STEP columns of a constant number of rows. */
TD_INLINE void add_lora_step(uint8_t *values, const td_lora_tile *t, const float *up,
                             const float *down, size_t rows, td_target type)
{
    v_pair sums[LORA_ROWS];
    TD_UNROLL(8)
    for (size_t i = 0; i < rows; i++)
        sums[i] = (v_pair){{0}, {0}};
    for (size_t k = 0; k < t->rank; k++, down += TD_LORA_PANEL) {
        v_f32 low = load_f32((const uint8_t *)down);
        v_f32 high =
            load_f32((const uint8_t *)(down + (type == TD_TO_BF16 ? TD_LORA_PANEL / 2 : LANES)));
        TD_UNROLL(8)
        for (size_t i = 0; i < rows; i++) {
            sums[i].low = multiply_add(up[i * t->rank + k], low, sums[i].low);
            sums[i].high = multiply_add(up[i * t->rank + k], high, sums[i].high);
        }
    }

    v_f32 total = {0}; /* a NaN anywhere shows in it, which is cheaper than a test of each */
    TD_UNROLL(8)
    for (size_t i = 0; i < rows; i++) {
        v_pair base = load_base(values + i * t->pitch, type);
        sums[i] = (v_pair){base.low + sums[i].low * t->scale, base.high + sums[i].high * t->scale};
        total = i ? total + (sums[i].low + sums[i].high) : sums[i].low + sums[i].high;
    }
    if (__builtin_expect(has_nan(total), false)) {
        TD_UNROLL(8)
        for (size_t i = 0; i < rows; i++)
            sums[i] = (v_pair){with_one_nan(sums[i].low), with_one_nan(sums[i].high)};
    }
    TD_UNROLL(8)
    for (size_t i = 0; i < rows; i++)
        store_merged(values + i * t->pitch, sums[i], type);
}

TD_INLINE void add_lora_rows(const td_lora_tile *t, size_t row, size_t rows, size_t first,
                             size_t end, td_target type)
{
    for (size_t column = first; column < end; column += STEP)
        add_lora_step(t->values + row * t->pitch + column * TD_TARGET_BYTES(type), t,
                      t->up + row * t->rank,
                      t->down + td_lora_column_at(t->left + column, t->rank, type), rows, type);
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
