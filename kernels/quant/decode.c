#include "kernels/quant/decode.h"

#include "kernels/quant/loops.h"

enum {
    PIECE = TD_MAX_INDEXED_GROUPS, /* values that pass through all steps together, within L1 */
    GATHERED_CELLS = 256,
    MIN_TABLE_SPAN = 64, /* for a shorter group, a table costs more than it saves */
};

static uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static void look_up_nibbles(uint8_t *restrict dst, const uint8_t *restrict src, size_t count,
                            const td_code_tables *tables, bool high_first)
{
    const uint8_t *table = tables->values;
    for (size_t at = 0, run = tables->head; at < count; table += TABLE_BYTES, run = tables->span) {
        for (size_t end = at + least(run, count - at); at < end; at += 2) {
            memcpy(dst + 2 * (at + high_first), table + 2 * (src[at / 2] & 15), 2);
            memcpy(dst + 2 * (at + !high_first), table + 2 * (src[at / 2] >> 4), 2);
        }
    }
}

static void look_up_words(uint8_t *restrict dst, const uint8_t *restrict src, size_t count,
                          const td_code_tables *tables, unsigned shift)
{
    const uint8_t *table = tables->values;
    for (size_t at = 0, run = tables->head; at < count; table += TABLE_BYTES, run = tables->span)
        for (size_t end = at + least(run, count - at); at < end; at++)
            memcpy(dst + 2 * at, table + 2 * (td_load_u32(src + 4 * at) >> shift & 15), 2);
}

const td_quant_loops td_quant_loops_c = {nibbles,       nibble_of_words, scale,
                                         scale_indexed, multiply,        divide,
                                         transpose,     look_up_nibbles, look_up_words};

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

/* What the 16 codes stand for, or NULL for their numbers. It may be copied into `map`, since a
 * window may have any alignment. */
static const float *meaning_of_nibbles(float map[16], const row_decoder *r)
{
    static const float f4_values[16] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                                        -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    if (td_plane_exists(&r->layout->code_map))
        return memcpy(map, r->windows[TD_PLANE_CODE_MAP].data, 16 * sizeof *map);
    return r->layout->codes.dtype == TD_F4 ? f4_values : NULL;
}

static void load_nibbles(float *dst, const row_decoder *r, uint64_t first, size_t count)
{
    const td_plane *plane = &r->layout->codes;
    const td_window *window = &r->windows[TD_PLANE_CODES];
    float map[16];
    const float *table = meaning_of_nibbles(map, r);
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

/* The groups that some values belong to. The first has `head` of them, and the rest `span`. */
typedef struct grouping {
    uint64_t first, head, span;
    size_t count;
} grouping;

static grouping groups_of(const td_quant_layout *layout, uint64_t column, size_t count)
{
    uint64_t span = layout->scales.column_span, first = column / span;
    if (td_plane_exists(&layout->group_index))
        return (grouping){.count = td_groups_in_row(layout)};
    return (grouping){first, span - column % span, span, (column + count - 1) / span - first + 1};
}

/* A product with 1 / scale would round twice. */
static void divide_groups(float *values, const row_decoder *r, const float *scales, grouping g,
                          size_t count)
{
    for (size_t run = g.head; count; values += run, count -= run, run = g.span) {
        run = least(run, count);
        r->kernels->quant.divide(values, run, *scales++);
    }
}

static void apply_groups(float *values, const row_decoder *r, grouping g, uint64_t column,
                         size_t count)
{
    const td_quant_layout *layout = r->layout;
    bool is_indexed = td_plane_exists(&layout->group_index);
    bool has_zeros = td_plane_exists(&layout->zeros), has_biases = td_plane_exists(&layout->biases);
    uint64_t first = g.first;
    size_t n = g.count;
    float scales[PIECE], zeros[PIECE], biases[PIECE];

    load_cells(scales, r, TD_PLANE_SCALES, first, n);
    if (td_plane_exists(&layout->scale_map))
        apply_scale_map(scales, r, first, n);
    if (layout->scales_divide) {
        divide_groups(values, r, scales, g, count);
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
        r->kernels->quant.scale(values, count, &groups, g.head, g.span);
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

static bool divides_columns(const td_quant_layout *layout)
{
    return layout->last_step == TD_LAST_DIVIDE && layout->outer.column_span == 1;
}

/* Takes codes through the formula, and writes the results. */
static void finish(uint8_t *dst, float *values, const row_decoder *r, td_target to, grouping g,
                   uint64_t column, size_t count)
{
    apply_groups(values, r, g, column, count);
    if (divides_columns(r->layout))
        divide_columns(values, r, column, count);
    else if (r->layout->last_step != TD_LAST_NONE)
        apply_last_step(values, r, count);
    r->kernels->convert[TD_F32][to](dst, (const uint8_t *)values, count);
}

static void compute_piece(uint8_t *dst, const row_decoder *r, td_target to, uint64_t column,
                          size_t count)
{
    _Alignas(64) float values[PIECE];
    load_codes(values, r, column, count);
    finish(dst, values, r, to, groups_of(r->layout, column, count), column, count);
}

/* ---- Tables. A group of 4-bit codes has only 16 values, so the formula is applied to those ----
 */

static bool suits_tables(const td_quant_layout *layout, td_target to)
{
    uint64_t span = layout->scales.column_span;
    return (layout->codes.bits == 4 || layout->codes.packing == TD_PACK_AWQ_ROWS) &&
           TD_TARGET_BYTES(to) == 2 && span >= MIN_TABLE_SPAN &&
           (span % TD_LOOK_UP_STEP == 0 || span >= layout->columns) &&
           !td_plane_exists(&layout->group_index) && !divides_columns(layout);
}

/* The column and the count are multiples of TD_LOOK_UP_STEP. */
static void look_up_piece(uint8_t *dst, const row_decoder *r, td_target to, uint64_t column,
                          size_t count)
{
    enum { MAX_GROUPS = PIECE / MIN_TABLE_SPAN + 1 };
    static const float numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    _Alignas(64) float values[16 * MAX_GROUPS];
    _Alignas(64) uint8_t results[TABLE_BYTES * MAX_GROUPS];
    float map[16];
    const float *meaning = meaning_of_nibbles(map, r);
    grouping g = groups_of(r->layout, column, count);
    for (size_t i = 0; i < g.count; i++)
        memcpy(values + 16 * i, meaning ? meaning : numbers, sizeof numbers);
    finish(results, values, r, to, (grouping){g.first, 16, 16, g.count}, 0, 16 * g.count);

    const td_window *codes = &r->windows[TD_PLANE_CODES];
    td_code_tables tables = {results, g.head, g.span};
    if (r->layout->codes.packing == TD_PACK_AWQ_ROWS)
        r->kernels->quant.look_up_words(dst, byte_at(codes, r->row / 8, 4 * column), count, &tables,
                                        td_awq_shift(r->row));
    else
        r->kernels->quant.look_up_nibbles(dst, byte_at(codes, r->row, column / 2), count, &tables,
                                          r->layout->codes.packing == TD_PACK_HIGH_FIRST);
}

void td_quant_decode(uint8_t *dst, const td_kernels *kernels, const td_quant_input *input,
                     td_target to, uint64_t row, uint64_t column, size_t count)
{
    const row_decoder r = {kernels, &input->layout, input->windows, row};
    bool has_tables = suits_tables(&input->layout, to);
    for (size_t n; count; dst += n * TD_TARGET_BYTES(to), column += n, count -= n) {
        n = least(count, PIECE);
        if (!has_tables || n < TD_LOOK_UP_STEP)
            compute_piece(dst, &r, to, column, n);
        else if (column % TD_LOOK_UP_STEP)
            compute_piece(dst, &r, to, column, n = TD_LOOK_UP_STEP - column % TD_LOOK_UP_STEP);
        else
            look_up_piece(dst, &r, to, column, n -= n % TD_LOOK_UP_STEP);
    }
}
