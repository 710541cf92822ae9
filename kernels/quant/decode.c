#include "kernels/quant/decode.h"

#include "kernels/quant/loops.h"

enum {
    PIECE = TD_MAX_INDEXED_GROUPS, /* values that pass through all steps together, within L1 */
    GATHERED_CELLS = 256,
};

const td_quant_loops td_quant_loops_c = {nibbles,  nibble_of_words, scale,    scale_indexed,
                                         multiply, divide,          transpose};

static uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

/* ---- Windows ---- */

static td_box box_of(const td_quant_layout *layout, const td_plane *plane, td_area area)
{
    uint64_t down[] = {td_cell_of_row(layout, plane, area.top),
                       td_cell_of_row(layout, plane, area.bottom - 1)};
    uint64_t across[] = {area.left / plane->column_span, (area.right - 1) / plane->column_span};
    const uint64_t *lines = plane->transposed ? across : down;
    const uint64_t *cells = plane->transposed ? down : across;
    if (plane->packing == TD_PACK_TILES) {
        uint64_t top = lines[0] / TD_TILE_LINES, left = cells[0] / TD_TILE_CELLS;
        return (td_box){top, lines[1] / TD_TILE_LINES - top + 1, left * TD_TILE_BYTES,
                        (cells[1] / TD_TILE_CELLS - left + 1) * TD_TILE_BYTES};
    }

    uint64_t unit = plane->words_transposed || plane->packing == TD_PACK_AWQ ? 4 : 1;
    uint64_t first = td_bit_of_cell(plane, cells[0]) / (8 * unit);
    uint64_t last = (td_bit_of_cell(plane, cells[1]) + plane->bits - 1) / (8 * unit);
    return (td_box){lines[0], lines[1] - lines[0] + 1, first * unit, (last - first + 1) * unit};
}

td_window td_window_for(const td_quant_layout *layout, td_plane_id id, td_area area)
{
    const td_plane *plane = &layout->planes[id];
    bool is_indexed =
        td_plane_exists(&layout->group_index) && (id == TD_PLANE_SCALES || id == TD_PLANE_ZEROS);
    if (plane->row_span == TD_WHOLE)
        area = (td_area){0, layout->rows, area.left, area.right};
    if (plane->column_span == TD_WHOLE || is_indexed) /* any column may be in any group */
        area = (td_area){area.top, area.bottom, 0, layout->columns};
    td_box box = box_of(layout, plane, area);
    return (td_window){area, box, NULL, box.width};
}

static const uint8_t *byte_at(const td_window *window, uint64_t line, uint64_t byte)
{
    return window->data + (line - window->box.line) * window->pitch + (byte - window->box.byte);
}

/* ---- Cells, as f32 ---- */

static inline uint32_t field_at(const td_plane *plane, const td_window *window, uint64_t line,
                                uint64_t cell)
{
    uint64_t bit = td_bit_of_cell(plane, cell);
    return td_load_u32(byte_at(window, line, bit / 8)) >> bit % 8 & ((1u << plane->bits) - 1);
}

/* For typed cells that do not lie side by side. */
static void gather_cells(float *dst, const td_plane *plane, const td_window *window,
                         td_convert_fn *widen, uint64_t down, uint64_t first, size_t count)
{
    uint8_t cells[GATHERED_CELLS * sizeof(float)];
    size_t size = plane->bits / 8;
    for (size_t done = 0, step; done < count; done += step, first += step) {
        step = least(count - done, GATHERED_CELLS);
        for (size_t i = 0; i < step; i++)
            memcpy(cells + i * size,
                   plane->transposed
                       ? byte_at(window, first + i, down * size)
                       : byte_at(window, down / TD_TILE_LINES, td_byte_in_tiles(down, first + i)),
                   sizeof(float));
        widen((uint8_t *)(dst + done), cells, step);
    }
}

/* One row of the weight, and what it is decoded with. */
typedef struct row_decoder {
    const td_kernels *kernels;
    const td_quant_layout *layout;
    const td_window *windows;
    uint64_t row;
} row_decoder;

/* The cells of a plane that cover the row, from number `first` on. */
static void load_cells(float *dst, const row_decoder *r, td_plane_id id, uint64_t first,
                       size_t count)
{
    const td_plane *plane = &r->layout->planes[id];
    const td_window *window = &r->windows[id];
    uint64_t down = td_cell_of_row(r->layout, plane, r->row);
    td_dtype dtype = !plane->dtype && plane->bits == 8 ? TD_U8 : plane->dtype;
    td_convert_fn *widen = r->kernels->convert[dtype][TD_TO_F32];
    if (!dtype && plane->transposed)
        for (size_t i = 0; i < count; i++)
            dst[i] = (float)field_at(plane, window, first + i, down);
    else if (!dtype)
        for (size_t i = 0; i < count; i++)
            dst[i] = (float)field_at(plane, window, down, first + i);
    else if (plane->transposed || plane->packing == TD_PACK_TILES)
        gather_cells(dst, plane, window, widen, down, first, count);
    else
        widen((uint8_t *)dst, byte_at(window, down, first * plane->bits / 8), count);
}

static void load_nibbles(float *dst, const row_decoder *r, uint64_t first, size_t count)
{
    static const float f4_values[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                        -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    const td_plane *plane = &r->layout->codes;
    const td_window *window = &r->windows[TD_PLANE_CODES];
    const float *table = plane->dtype == TD_F4 ? f4_values : NULL;
    float map[16]; /* a copy, since a window may have any alignment */
    if (td_plane_exists(&r->layout->code_map))
        table = memcpy(map, r->windows[TD_PLANE_CODE_MAP].data, sizeof map);

    size_t odd = first % 2, bytes = (count - odd) / 2;
    if (odd)
        dst[0] = nibble_value(field_at(plane, window, r->row, first), table);
    r->kernels->quant.nibbles(dst + odd, byte_at(window, r->row, (first + odd) / 2), bytes, table,
                              plane->packing == TD_PACK_HIGH_FIRST);
    if (odd + 2 * bytes < count)
        dst[count - 1] = nibble_value(field_at(plane, window, r->row, first + count - 1), table);
}

static void load_codes(float *dst, const row_decoder *r, uint64_t first, size_t count)
{
    if (r->layout->codes.packing == TD_PACK_AWQ_ROWS)
        r->kernels->quant.nibble_of_words(
            dst, byte_at(&r->windows[TD_PLANE_CODES], r->row / 8, 4 * first), count,
            td_awq_shift(r->row));
    else if (r->layout->codes.bits == 4)
        load_nibbles(dst, r, first, count);
    else
        load_cells(dst, r, TD_PLANE_CODES, first, count);
}

/* ---- The formula ---- */

/* scale = scale_map[scale] * outer + constant, for the scales from number `first` on. */
static void apply_scale_map(float *scales, const row_decoder *r, uint64_t first, size_t count)
{
    const uint8_t *map = r->windows[TD_PLANE_SCALE_MAP].data;
    for (size_t i = 0; i < count; i++)
        scales[i] = td_load_f32(map + 4 * (size_t)scales[i]);

    uint64_t each = r->layout->outer.column_span / r->layout->scales.column_span;
    for (size_t done = 0, run; done < count; done += run) {
        float outer, zero = 0;
        run = least(count - done, each - (first + done) % each);
        load_cells(&outer, r, TD_PLANE_OUTER, (first + done) / each, 1);
        td_groups group = {&outer, &zero, &r->layout->constant, 1};
        r->kernels->quant.scale(scales + done, run, &group, run, run);
    }
}

/* The first group has `run` values. A product with 1 / scale would round twice. */
static void divide_groups(float *values, const row_decoder *r, const float *scales, size_t run,
                          size_t count)
{
    for (; count; values += run, count -= run, run = r->layout->scales.column_span) {
        run = least(run, count);
        r->kernels->quant.divide(values, run, *scales++);
    }
}

static void apply_groups(float *values, const row_decoder *r, uint64_t column, size_t count)
{
    const td_quant_layout *layout = r->layout;
    bool is_indexed = td_plane_exists(&layout->group_index);
    bool has_zeros = td_plane_exists(&layout->zeros), has_biases = td_plane_exists(&layout->biases);
    uint64_t span = layout->scales.column_span, first = is_indexed ? 0 : column / span;
    size_t n = is_indexed ? td_groups_in_row(layout) : (column + count - 1) / span - first + 1;
    float scales[PIECE], zeros[PIECE], biases[PIECE];

    load_cells(scales, r, TD_PLANE_SCALES, first, n);
    if (td_plane_exists(&layout->scale_map))
        apply_scale_map(scales, r, first, n);
    if (layout->scales_divide) {
        divide_groups(values, r, scales, span - column % span, count);
        return;
    }
    if (has_biases)
        load_cells(biases, r, TD_PLANE_BIASES, first, n);
    if (has_zeros)
        load_cells(zeros, r, TD_PLANE_ZEROS, first, n);
    for (size_t i = 0; i < n; i++)
        zeros[i] = (has_zeros ? zeros[i] : 0) + layout->zero_offset;

    td_groups groups = {scales, zeros, has_biases ? biases : NULL, n};
    if (is_indexed)
        r->kernels->quant.scale_indexed(values, count, &groups,
                                        byte_at(&r->windows[TD_PLANE_GROUP_INDEX], 0, 4 * column));
    else
        r->kernels->quant.scale(values, count, &groups, span - column % span, span);
}

static void divide_columns(float *values, const row_decoder *r, uint64_t column, size_t count)
{
    float divisors[PIECE];
    load_cells(divisors, r, TD_PLANE_OUTER, column, count);
    for (size_t i = 0; i < count; i++)
        values[i] /= divisors[i];
}

static void apply_last_step(float *values, const row_decoder *r, size_t count)
{
    float operand = r->layout->constant;
    if (td_plane_exists(&r->layout->outer))
        load_cells(&operand, r, TD_PLANE_OUTER, 0, 1);
    if (r->layout->last_step == TD_LAST_MULTIPLY)
        r->kernels->quant.multiply(values, count, operand);
    else
        r->kernels->quant.divide(values, count, operand);
}

void td_quant_decode(uint8_t *dst, const td_kernels *kernels, const td_quant_input *input,
                     td_target to, uint64_t row, uint64_t column, size_t count)
{
    const row_decoder r = {kernels, &input->layout, input->windows, row};
    _Alignas(64) float values[PIECE];
    for (size_t done = 0, n; done < count; done += n) {
        n = least(count - done, PIECE);
        load_codes(values, &r, column + done, n);
        apply_groups(values, &r, column + done, n);
        if (input->layout.last_step == TD_LAST_DIVIDE && input->layout.outer.column_span == 1)
            divide_columns(values, &r, column + done, n);
        else if (input->layout.last_step != TD_LAST_NONE)
            apply_last_step(values, &r, n);
        kernels->convert[TD_F32][to](dst + done * TD_TARGET_BYTES(to), (const uint8_t *)values, n);
    }
}
