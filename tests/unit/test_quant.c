/* The reference of kernels/quant against cases worked by hand, and the fast decoder on every
 * instruction set against the reference. */
#include "instruction_sets.h"
#include "kernels/quant/decode.h"
#include "kernels/quant/reference.h"

/* ---- The reference ---- */

static td_plane fields(unsigned bits, td_packing packing)
{
    return (td_plane){.row_span = 1, .column_span = 1, .bits = bits, .packing = packing};
}

static td_plane typed(td_dtype dtype, uint64_t row_span, uint64_t column_span, uint64_t line_bytes)
{
    unsigned bits = 8 * td_dtypes[dtype].block_bytes / td_dtypes[dtype].block_elements;
    return (td_plane){row_span, column_span, line_bytes, dtype, .bits = bits};
}

static float cell(td_plane plane, const void *bytes, uint64_t row, uint64_t across)
{
    td_quant_layout layout = {.matrix_rows = 1024, .scales = plane};
    const uint8_t *planes[TD_PLANE_COUNT] = {[TD_PLANE_SCALES] = bytes};
    return td_cell_value(&layout, planes, TD_PLANE_SCALES, row, across);
}

static void each_packing_gives_its_cells_in_order(void **state)
{
    (void)state;
    /* An octal digit is a 3-bit cell. */
    static const struct {
        td_packing packing;
        unsigned bits;
        uint32_t words[2];
        size_t count;
        float cells[12];
    } cases[] = {
        {TD_PACK_STREAM, 1, {0x0D}, 5, {1, 0, 1, 1, 0}},
        {TD_PACK_STREAM, 2, {0x1BE4}, 8, {0, 1, 2, 3, 3, 2, 1, 0}},
        {TD_PACK_STREAM, 3, {012107654321, 7}, 12, {1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 5, 3}},
        {TD_PACK_STREAM, 4, {0x87654321, 0xF9}, 10, {1, 2, 3, 4, 5, 6, 7, 8, 9, 15}},
        {TD_PACK_STREAM, 8, {0x04FF0201, 0x80}, 5, {1, 2, 255, 4, 128}},
        {TD_PACK_WHOLE_WORDS, 3, {032107654321, 035}, 12, {1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 5, 3}},
        {TD_PACK_HIGH_FIRST, 4, {0x78563412, 0x9F}, 10, {1, 2, 3, 4, 5, 6, 7, 8, 9, 15}},
        {TD_PACK_AWQ, 4, {0x86427531, 0x000F0009}, 10, {1, 2, 3, 4, 5, 6, 7, 8, 9, 15}},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        for (size_t k = 0; k < cases[i].count; k++)
            assert_true(cell(fields(cases[i].bits, cases[i].packing), cases[i].words, 0, k) ==
                        cases[i].cells[k]);
}

static void gptq_and_awq_words_run_down_the_file(void **state)
{
    (void)state;
    /* qweight[2][2]. GPTQ: 2 rows of 16 columns. AWQ: 16 rows of 2 columns. */
    static const uint32_t words[] = {0x76543210, 0xFEDCBA98, 0x89ABCDEF, 0x01234567};
    static const float awq_column[] = {0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15};
    td_plane gptq = fields(4, TD_PACK_STREAM), awq = fields(32, TD_PACK_AWQ_ROWS);
    gptq.words_transposed = awq.words_transposed = true;
    gptq.line_bytes = awq.line_bytes = 8;
    awq.row_span = 8;
    assert_true(cell(gptq, words, 0, 2) == 2 && cell(gptq, words, 0, 9) == 14);
    assert_true(cell(gptq, words, 1, 2) == 10 && cell(gptq, words, 1, 9) == 6);
    for (size_t row = 0; row < 16; row++) {
        assert_true(cell(awq, words, row, 0) == awq_column[row]);
        assert_true(cell(awq, words, row, 1) == 15 - awq_column[row]);
    }
}

static void tiles_interleave_their_lines(void **state)
{
    (void)state;
    static const struct {
        size_t line, cell, byte;
    } cases[] = {{0, 0, 0},     {0, 3, 3},   {1, 0, 16},     {32, 0, 4},    {97, 2, 30},
                 {127, 3, 511}, {0, 4, 512}, {128, 0, 1024}, {129, 5, 1553}};
    td_plane plane = typed(TD_U8, 1, 1, 8);
    plane.packing = TD_PACK_TILES;
    for (size_t i = 0; i < COUNT(cases); i++) {
        uint8_t bytes[4 * 512] = {0};
        bytes[cases[i].byte] = 7;
        assert_true(cell(plane, bytes, cases[i].line, cases[i].cell) == 7);
    }
}

static void typed_cells_are_numbers_and_may_be_transposed(void **state)
{
    (void)state;
    static const uint16_t halves[] = {0x3C00, 0x4000, 0x4200, 0xC400}; /* 1, 2, 3, -4 */
    td_plane plane = typed(TD_F16, 1, 1, 4);
    assert_true(cell(plane, halves, 0, 1) == 2 && cell(plane, halves, 1, 1) == -4);
    plane.transposed = true;
    assert_true(cell(plane, halves, 0, 1) == 3 && cell(plane, halves, 1, 0) == 2);
    assert_true(cell(typed(TD_I8, 1, 1, 1), "\xFE", 0, 0) == -2);
    assert_true(cell(typed(TD_F4, 1, 1, 1), "\xF3", 0, 0) == 1.5f);
    assert_true(cell(typed(TD_F4, 1, 1, 1), "\xF3", 0, 1) == -6);
}

static void row_spans_start_anew_in_each_matrix(void **state)
{
    (void)state;
    static const uint64_t cells[] = {0, 0, 1, 2, 2, 3};
    td_quant_layout layout = {.rows = 6, .matrix_rows = 3, .scales.row_span = 2};
    for (size_t row = 0; row < COUNT(cells); row++)
        assert_int_equal(td_cell_of_row(&layout, &layout.scales, row), cells[row]);
}

static void expect_row(const td_quant_layout *layout, const uint8_t **planes, const float want[4])
{
    for (size_t column = 0; column < 4; column++)
        assert_int_equal(td_bits_of(td_quant_value(layout, planes, 0, column)),
                         td_bits_of(want[column]));
}

#define FLOATS(...) ((const uint8_t *)(const float[]){__VA_ARGS__})

static void each_plane_has_its_place_in_the_formula(void **state)
{
    (void)state;
    const uint8_t *planes[] = {[TD_PLANE_CODES] = (const uint8_t *)"\x53\x90", /* 3, 5, 0, 9 */
                               [TD_PLANE_SCALES] = FLOATS(2, -10),
                               [TD_PLANE_ZEROS] = FLOATS(1, 4),
                               [TD_PLANE_BIASES] = FLOATS(0.5f, 100),
                               [TD_PLANE_OUTER] = FLOATS(4, 8, -1, -0.5f),
                               [TD_PLANE_GROUP_INDEX] = (const uint8_t *)(int32_t[]){1, 0, 0, 1},
                               [TD_PLANE_CODE_MAP] = FLOATS(7, 0, 0, -1, 0, 0.25f, 0, 0, 0, 3),
                               [TD_PLANE_SCALE_MAP] = FLOATS(0, 0.5f, -2)};
    const td_quant_layout plain = {1, 4, 1, .codes = fields(4, TD_PACK_STREAM),
                                   .scales = typed(TD_F32, 1, 2, 8)};
    td_quant_layout l = plain;
    expect_row(&l, planes, (float[]){6, 10, -0.0f, -90});
    l.zeros = l.scales;
    l.zero_offset = 1;
    expect_row(&l, planes, (float[]){2, 6, 50, -40});
    l.group_index = typed(TD_I32, TD_WHOLE, 1, 16);
    expect_row(&l, planes, (float[]){20, 6, -4, -40});

    l = plain;
    l.biases = l.scales;
    expect_row(&l, planes, (float[]){6.5f, 10.5f, 100, 10});
    l.last_step = TD_LAST_DIVIDE;
    l.constant = 2;
    expect_row(&l, planes, (float[]){3.25f, 5.25f, 50, 5});
    l.outer = typed(TD_F32, TD_WHOLE, TD_WHOLE, 4);
    expect_row(&l, planes, (float[]){1.625f, 2.625f, 25, 2.5f});
    l.last_step = TD_LAST_MULTIPLY;
    expect_row(&l, planes, (float[]){26, 42, 400, 40});

    l = plain;
    l.scales_divide = true;
    expect_row(&l, planes, (float[]){1.5f, 2.5f, -0.0f, -0.9f});

    l = plain;
    l.last_step = TD_LAST_DIVIDE;
    l.outer = typed(TD_F32, TD_WHOLE, 1, 16);
    expect_row(&l, planes, (float[]){1.5f, 1.25f, 0, 180});

    l = plain;
    l.code_map = td_map_plane(16);
    expect_row(&l, planes, (float[]){-2, 0.5f, -70, -30});
    planes[TD_PLANE_SCALES] = (const uint8_t *)"\2\1"; /* -2 * 4 + 1 and 0.5 * 8 + 1 */
    l.scales = typed(TD_U8, 1, 2, 2);
    l.scale_map = td_map_plane(256);
    l.outer = typed(TD_F32, 1, 2, 8);
    l.constant = 1;
    expect_row(&l, planes, (float[]){7, -1.75f, 35, 15});
}

/* 3 * (1 + 2^-23) rounds up to 3 + 2^-21. A fused multiply-add would leave 3 * 2^-23. */
static void the_product_is_rounded_before_the_bias_is_added(void **state)
{
    (void)state;
    static volatile float scale = 1 + 0x1p-23f; /* so that the compiler cannot fold it */
    const uint8_t *planes[TD_PLANE_COUNT] = {[TD_PLANE_CODES] = (const uint8_t *)"\3",
                                             [TD_PLANE_SCALES] = FLOATS(scale),
                                             [TD_PLANE_BIASES] = FLOATS(-3)};
    td_quant_layout layout = {1, 1, 1, .codes = fields(4, TD_PACK_STREAM)};
    layout.scales = layout.biases = typed(TD_F32, 1, 1, 4);
    assert_true(td_quant_value(&layout, planes, 0, 0) == 0x1p-21f);
}

/* ---- The fast decoder ---- */

static uint64_t seed;

#define PICK(type, ...) \
    ((const type[]){__VA_ARGS__})[random_below(&seed, COUNT(((const type[]){__VA_ARGS__})))]

static bool one_in(uint64_t n)
{
    return random_below(&seed, n) == 0;
}

static uint64_t round_up(uint64_t n, uint64_t unit)
{
    return (n + unit - 1) / unit * unit;
}

static td_plane random_fields(void)
{
    td_plane plane = fields(PICK(unsigned, 1, 2, 3, 4, 4, 4, 5, 6, 7, 8),
                            PICK(td_packing, TD_PACK_STREAM, TD_PACK_WHOLE_WORDS));
    plane.words_transposed = one_in(2);
    return plane;
}

static td_plane random_codes(void)
{
    td_plane codes = fields(4, PICK(td_packing, TD_PACK_STREAM, TD_PACK_HIGH_FIRST));
    switch (random_below(&seed, 6)) {
    case 0:
        return codes;
    case 1:
        codes.dtype = TD_F4;
        return codes;
    case 2:
        return (td_plane){8, 1, .packing = TD_PACK_AWQ_ROWS, .bits = 32, .words_transposed = true};
    case 3:
        return typed(PICK(td_dtype, TD_I8, TD_F8_E4M3, TD_F8_E5M2, TD_F8_E4M3FNUZ), 1, 1, 0);
    default:
        return random_fields();
    }
}

/* Scales, biases or typed zeros. */
static td_plane random_numbers(uint64_t row_span, uint64_t column_span)
{
    td_plane plane = typed(PICK(td_dtype, TD_F32, TD_F16, TD_BF16, TD_F8_E4M3, TD_F8_E8M0, TD_I8),
                           row_span, column_span, 0);
    if (plane.bits == 8 && one_in(2))
        plane.packing = TD_PACK_TILES;
    else
        plane.transposed = one_in(2);
    return plane;
}

static td_plane random_zeros(const td_plane *scales)
{
    if (one_in(3))
        return random_numbers(scales->row_span, scales->column_span);
    td_plane zeros = one_in(3) ? fields(4, TD_PACK_AWQ) : random_fields();
    zeros.row_span = scales->row_span;
    zeros.column_span = scales->column_span;
    zeros.transposed = one_in(2);
    return zeros;
}

/* Some are taller than a tile, and some wider than the pieces that the decoder works in. */
static td_quant_layout random_layout(void)
{
    td_quant_layout l = {.codes = random_codes(), .zero_offset = PICK(float, 0, 0, 1, 8)};
    bool is_wide = one_in(16);
    l.columns = 1 + random_below(&seed, is_wide ? 9000 : 150);
    l.matrix_rows = 1 + random_below(&seed, is_wide ? 3 : one_in(8) ? 300 : 20);
    l.rows = l.matrix_rows * (l.codes.row_span == 1 ? PICK(unsigned, 1, 1, 2, 3) : 1);
    uint64_t span = PICK(uint64_t, 1, 3, 16, 32, 37, 64, 96, 100, 128, TD_WHOLE);
    l.scales = random_numbers(PICK(uint64_t, 1, 1, 1, 5, 128, TD_WHOLE), span);
    l.constant = PICK(float, 127, 0.0371f);
    if (one_in(2))
        l.zeros = random_zeros(&l.scales);
    if (l.codes.bits == 4 && !l.codes.dtype && one_in(2))
        l.code_map = td_map_plane(16);

    if (span != TD_WHOLE && one_in(5)) {
        l.scales = typed(TD_U8, l.scales.row_span, span, 0);
        l.scale_map = td_map_plane(256);
        l.outer = typed(TD_F32, l.scales.row_span, span * PICK(unsigned, 1, 3, 256), 0);
        return l;
    }
    if (one_in(3) && td_groups_in_row(&l) <= TD_MAX_INDEXED_GROUPS)
        l.group_index = typed(TD_I32, TD_WHOLE, 1, 0);
    else if (one_in(2))
        l.biases = random_numbers(l.scales.row_span, span);
    else
        l.scales_divide = !td_plane_exists(&l.zeros) && one_in(2);
    l.last_step = PICK(td_last_step, TD_LAST_NONE, TD_LAST_MULTIPLY, TD_LAST_DIVIDE);
    if (l.last_step != TD_LAST_NONE && one_in(2))
        l.outer = random_numbers(PICK(uint64_t, 1, TD_WHOLE), TD_WHOLE);
    else if (l.last_step == TD_LAST_DIVIDE && one_in(2))
        l.outer = random_numbers(TD_WHOLE, 1);
    return l;
}

/* Sets line_bytes, and returns a tensor of random cells that has no byte to spare. */
static uint8_t *random_tensor(td_quant_layout *layout, td_plane_id id, bool is_extreme)
{
    td_plane *plane = &layout->planes[id];
    uint64_t down = td_cell_of_row(layout, plane, layout->rows - 1) + 1;
    uint64_t across = (layout->columns - 1) / plane->column_span + 1;
    uint64_t lines = plane->transposed ? across : down, cells = plane->transposed ? down : across;
    uint64_t bytes = round_up(td_bit_of_cell(plane, cells - 1) + plane->bits, 8) / 8;
    if (plane->words_transposed || plane->packing == TD_PACK_AWQ || plane->packing == TD_PACK_TILES)
        bytes = round_up(bytes, 4);
    if (plane->packing == TD_PACK_TILES)
        lines = round_up(lines, 128);
    plane->line_bytes = plane->words_transposed ? 4 * lines : bytes;

    uint8_t *tensor = allocate(lines * bytes);
    fill_random(tensor, lines * bytes, &seed);
    /* Floats near 1 make every rounding matter. Random bytes bring NaNs and overflows. */
    size_t size = td_dtypes[plane->dtype].block_bytes;
    for (size_t at = size - 1; size > 1 && !is_extreme && at < lines * bytes; at += size)
        tensor[at] = (uint8_t)((tensor[at] & 0x83) + 0x3D);
    for (size_t at = 0; id == TD_PLANE_GROUP_INDEX && at < bytes; at += 4)
        memcpy(tensor + at, &(uint32_t){(uint32_t)random_below(&seed, td_groups_in_row(layout))},
               4);
    return tensor;
}

/* Fills a window at an odd address, with rubbish in its gaps, and returns what to free. */
static void *fill_window(td_window *window, const td_plane *plane, const uint8_t *tensor,
                         const td_kernels *kernels)
{
    td_box box = window->box;
    window->pitch += random_below(&seed, 4);
    size_t size = 1 + (box.height - 1) * window->pitch + box.width + TD_WINDOW_PADDING;
    uint8_t *memory = allocate(size);
    fill_random(memory, size, &seed);
    uint64_t line_bytes = plane->line_bytes * (plane->packing == TD_PACK_TILES ? 128 : 1);
    if (plane->words_transposed)
        kernels->quant.transpose(memory + 1, window->pitch,
                                 tensor + box.byte / 4 * line_bytes + 4 * box.line, line_bytes,
                                 box.width / 4, box.height);
    else
        for (size_t i = 0; i < box.height; i++)
            memcpy(memory + 1 + i * window->pitch, tensor + (box.line + i) * line_bytes + box.byte,
                   box.width);
    window->data = memory + 1;
    return memory;
}

static bool row_matches(const td_kernels *kernels, const td_quant_input *input,
                        const uint8_t *const *tensors, uint64_t row, td_area area)
{
    enum { GUARD = 64 };
    td_target to = PICK(td_target, TD_TO_F32, TD_TO_F32, TD_TO_F16, TD_TO_BF16, TD_TO_F64);
    size_t count = area.right - area.left, size = count * TD_TARGET_BYTES(to) + 2 * GUARD;
    uint8_t *want = memset(allocate(size), 0xA5, size), *got = memset(allocate(size), 0xA5, size);
    for (size_t i = 0; i < count; i++)
        td_write_float(want + GUARD - 1 + i * TD_TARGET_BYTES(to),
                       td_quant_value(&input->layout, tensors, row, area.left + i), to);
    td_quant_decode(got + GUARD - 1, kernels, input, to, row, area.left, count);
    bool matches = memcmp(got, want, size) == 0;
    free(want);
    free(got);
    return matches;
}

static bool area_matches(const td_kernels *kernels, const td_quant_layout *layout,
                         const uint8_t *const *tensors, td_area area)
{
    td_quant_input input = {.layout = *layout};
    void *memory[TD_PLANE_COUNT] = {0};
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++) {
        if (!tensors[id])
            continue;
        input.windows[id] = td_window_for(layout, id, area);
        memory[id] = fill_window(&input.windows[id], &layout->planes[id], tensors[id], kernels);
    }
    bool matches = true;
    for (uint64_t row = area.top; row < area.bottom; row++)
        matches &= row_matches(kernels, &input, tensors, row, area);
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++)
        free(memory[id]);
    return matches;
}

static void random_layouts_decode_like_the_reference(void **state)
{
    (void)state;
    for (unsigned number = 0; number < 4000; number++) {
        seed = number;
        td_quant_layout l = random_layout();
        uint8_t *tensors[TD_PLANE_COUNT] = {0};
        for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++)
            if (td_plane_exists(&l.planes[id]))
                tensors[id] = random_tensor(&l, id, number % 4 == 0);

        uint64_t top = random_below(&seed, l.rows), left = random_below(&seed, l.columns);
        const td_area areas[] = {{0, l.rows, 0, l.columns},
                                 {top, top + 1, left, left + 1},
                                 {top, top + 1 + random_below(&seed, l.rows - top), left,
                                  left + 1 + random_below(&seed, l.columns - left)}};
        for (size_t set = 0; set < set_count; set++) {
            for (size_t i = 0; i < COUNT(areas); i++) {
                bool matches = area_matches(&sets[set], &l, (const uint8_t **)tensors, areas[i]);
                if (!matches)
                    print_error("%s, seed %u, area %zu\n", td_isa_names[sets[set].isa], number, i);
                assert_true(matches);
            }
        }
        for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++)
            free(tensors[id]);
    }
}

static void a_window_holds_only_the_bytes_of_its_area(void **state)
{
    (void)state;
    td_quant_layout gptq = {64, 256, 64, .codes = fields(3, TD_PACK_STREAM),
                            .scales = typed(TD_F16, 1, 32, 128)};
    gptq.codes.words_transposed = gptq.scales.transposed = true;
    td_area area = {10, 13, 40, 70}; /* bits 120 to 210 of a row, in groups 1 and 2 */
    td_window codes = td_window_for(&gptq, TD_PLANE_CODES, area);
    td_window scales = td_window_for(&gptq, TD_PLANE_SCALES, area);
    assert_memory_equal(&codes.box, (&(td_box){10, 3, 12, 16}), sizeof(td_box));
    assert_memory_equal(&scales.box, (&(td_box){1, 2, 20, 6}), sizeof(td_box));
}

static void x86_sets_bring_their_own_loops(void **state)
{
    (void)state;
    for (size_t set = 1; set < set_count; set++)
        if (sets[set].isa != TD_ISA_NEON)
            assert_true(sets[set].quant.nibbles != sets[0].quant.nibbles);
}

int main(void)
{
    find_sets();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_packing_gives_its_cells_in_order),
        cmocka_unit_test(gptq_and_awq_words_run_down_the_file),
        cmocka_unit_test(tiles_interleave_their_lines),
        cmocka_unit_test(typed_cells_are_numbers_and_may_be_transposed),
        cmocka_unit_test(row_spans_start_anew_in_each_matrix),
        cmocka_unit_test(each_plane_has_its_place_in_the_formula),
        cmocka_unit_test(the_product_is_rounded_before_the_bias_is_added),
        cmocka_unit_test(random_layouts_decode_like_the_reference),
        cmocka_unit_test(a_window_holds_only_the_bytes_of_its_area),
        cmocka_unit_test(x86_sets_bring_their_own_loops),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
