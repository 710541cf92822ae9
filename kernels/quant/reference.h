/* The definition of a quantized weight's values, one at a time. decode.c must give the same bits.
 * It compiles as C and as CUDA device code. */
#pragma once

#include "kernels/plain.h"
#include "kernels/quant/layout.h"

/* Where the file keeps a byte of a line. */
TD_INLINE uint64_t td_stored_offset(const td_plane *plane, uint64_t line, uint64_t byte)
{
    if (plane->words_transposed)
        return byte / 4 * plane->line_bytes + line * 4 + byte % 4;
    if (plane->packing == TD_PACK_TILES)
        return (line - line % TD_TILE_LINES) * plane->line_bytes + td_byte_in_tiles(line, byte);
    return line * plane->line_bytes + byte;
}

/* The cell that covers `row` and is number `across` from the left, as a number. */
TD_INLINE float td_cell_value(const td_quant_layout *layout, const uint8_t *const *planes,
                              td_plane_id id, uint64_t row, uint64_t across)
{
    const td_plane *plane = &layout->planes[id];
    uint64_t down = td_cell_of_row(layout, plane, row), line = plane->transposed ? across : down;
    uint64_t bit = td_bit_of_cell(plane, plane->transposed ? down : across), cell = 0;
    for (uint64_t i = 0; 8 * i < bit % 8 + plane->bits; i++)
        cell |= (uint64_t)planes[id][td_stored_offset(plane, line, bit / 8 + i)] << 8 * i;
    cell = cell >> bit % 8 & ((UINT64_C(1) << plane->bits) - 1);
    if (plane->packing == TD_PACK_AWQ_ROWS)
        cell = cell >> td_awq_shift(row) & 15;

#define TD_READ_CELL(ID, name, ...) \
    case TD_##ID:                   \
        return (float)td_read_##name((const uint8_t *)&cell);
    switch (plane->dtype) {
        TD_PLAIN_TYPES(TD_READ_CELL)
    case TD_F4:
        return td_read_f4((const uint8_t *)&cell, 0);
    default:
        return (float)cell;
    }
#undef TD_READ_CELL
}

/* planes[id] is the whole of that plane's tensor, as the file has it. */
TD_INLINE float td_quant_value(const td_quant_layout *layout, const uint8_t *const *planes,
                               uint64_t row, uint64_t column)
{
    uint64_t group = td_plane_exists(&layout->group_index)
                         ? td_load_u32(planes[TD_PLANE_GROUP_INDEX] + 4 * column)
                         : column / layout->scales.column_span;
    float code = td_cell_value(layout, planes, TD_PLANE_CODES, row, column);
    float scale = td_cell_value(layout, planes, TD_PLANE_SCALES, row, group);
    float zero = 0, outer = layout->constant;
    if (td_plane_exists(&layout->zeros))
        zero = td_cell_value(layout, planes, TD_PLANE_ZEROS, row, group);
    if (td_plane_exists(&layout->outer))
        outer =
            td_cell_value(layout, planes, TD_PLANE_OUTER, row, column / layout->outer.column_span);
    if (td_plane_exists(&layout->code_map))
        code = td_load_f32(planes[TD_PLANE_CODE_MAP] + 4 * (size_t)code);
    if (td_plane_exists(&layout->scale_map))
        scale =
            td_load_f32(planes[TD_PLANE_SCALE_MAP] + 4 * (size_t)scale) * outer + layout->constant;

    float value =
        layout->scales_divide ? code / scale : (code - (zero + layout->zero_offset)) * scale;
    if (td_plane_exists(&layout->biases))
        value += td_cell_value(layout, planes, TD_PLANE_BIASES, row, group);
    if (layout->last_step == TD_LAST_NONE)
        return value;
    return layout->last_step == TD_LAST_MULTIPLY ? value * outer : value / outer;
}
