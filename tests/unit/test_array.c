/* Arrays compose: two kinds that the product does not know, under and over those that it does. */
#include <stdlib.h>

#include "core/view/output.h"
#include "core/view/view.h"
#include "tests/unit/unit.h"

/* ---- A whole kind of array: an F32 array times a constant ---- */

typedef struct scaled {
    td_array array;
    float factor;
} scaled;

static td_status read_scaled(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                             td_reach reach, td_error *err)
{
    TD_TRY(td_node_read(dst, &node->inputs[0], first, count, reach, err));
    for (size_t i = 0; i < count; i++) {
        float value;
        memcpy(&value, dst + i * sizeof value, sizeof value);
        value *= ((const scaled *)node->array)->factor;
        memcpy(dst + i * sizeof value, &value, sizeof value);
    }
    return TD_OK;
}

static void hash_factor(td_hash *hash, const td_array *array)
{
    td_hash_bytes(hash, &((const scaled *)array)->factor, sizeof(float));
}

static const td_array *scale(td_arena *arena, const td_array *input, float factor)
{
    static const td_array_ops ops = {"scaled", .read = read_scaled, .hash = hash_factor};
    if (!input)
        return NULL;
    scaled *made = td_array_new(arena, sizeof *made,
                                (td_array){&ops, TD_F32, .ndim = input->ndim, .shape = input->shape,
                                           .inputs = &input, .input_count = 1});
    if (!made)
        return NULL;
    made->factor = factor;
    return &made->array;
}

/* ---- An F32 array whose elements are their own indices, and that notes how it is read ---- */

static struct {
    uint64_t elements, backward_reads, next;
    td_reach reach;
} seen;

static td_status read_indices(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                              td_reach reach, td_error *err)
{
    (void)err;
    assert_true(first + count <= reach.end && reach.end <= td_array_elements(node->array));
    seen.elements += count;
    seen.backward_reads += first < seen.next;
    seen.next = first + count;
    seen.reach = reach;
    for (size_t i = 0; i < count; i++)
        memcpy(dst + i * sizeof(float), &(float){(float)(first + i)}, sizeof(float));
    return TD_OK;
}

static void hash_nothing(td_hash *hash, const td_array *array)
{
    (void)hash, (void)array;
}

enum { ROWS = 300, COLUMNS = 5000 };

typedef struct fixture {
    td_engine engine;
    td_arena arena;
    td_context context;
    const td_array *indices; /* [ROWS, COLUMNS] */
} fixture;

static int set_up(void **state)
{
    static const td_array_ops ops = {"indices", .read = read_indices, .hash = hash_nothing};
    static const uint64_t shape[] = {ROWS, COLUMNS};
    fixture *f = *state = calloc(1, sizeof *f);
    td_error err;
    assert_int_equal(td_pool_new(&f->engine.pool, 2, ~0u, NULL, &err), TD_OK);
    f->context = (td_context){&f->engine, .arena = &f->arena};
    f->indices =
        td_array_new(&f->arena, sizeof(td_array), (td_array){&ops, TD_F32, 2, .shape = shape});
    memset(&seen, 0, sizeof seen);
    return 0;
}

static int tear_down(void **state)
{
    fixture *f = *state;
    td_arena_free(&f->arena);
    td_pool_free(f->engine.pool);
    free(f);
    return 0;
}

/* What a route would make of an entry with these values. */
static const td_view *plan(fixture *f, const td_array *values, const char *slice, const char *rows,
                           td_dtype dtype)
{
    static const td_tensor stored = {0};
    td_entry entry = {td_text_of("w"), TD_F32, values->ndim,
                      values->shape,   values, .stored = &stored};
    td_query query = {.dtype = dtype};
    td_output output;
    td_view *view;
    td_error err;
    assert_int_equal(slice ? td_parse_slice(&query.selection, td_text_of(slice), &f->arena, &err)
                           : td_parse_rows(&query.selection, td_text_of(rows), &f->arena, &err),
                     TD_OK);
    assert_int_equal(td_output_plan(&output, &f->context, &entry, &query, &err), TD_OK);
    assert_int_equal(td_view_new(&view, &f->arena, &err), TD_OK);
    assert_int_equal(td_view_add_array(view, output.array, &err), TD_OK);
    return view;
}

/* In pieces that begin and end inside elements. */
static const void *read_all(fixture *f, const td_view *view, size_t piece)
{
    uint8_t *bytes = td_arena_alloc(&f->arena, view->length);
    td_reader reader = td_reader_for(&f->context);
    td_error err;
    for (uint64_t at = 0; at < view->length; at += piece)
        assert_int_equal(
            td_view_read(bytes + at, view, &reader, at, td_min(piece, view->length - at), &err),
            TD_OK);
    td_reader_close(&reader);
    return bytes;
}

static void a_new_kind_is_sliced_and_converted_like_any_other(void **state)
{
    fixture *f = *state;
    const td_array *values = scale(&f->arena, scale(&f->arena, f->indices, 4), -0.125f);
    const td_view *view = plan(f, values, "10:20:3,4000:", NULL, TD_F64);
    assert_int_equal(view->length, 4 * 1000 * sizeof(double));
    assert_true(view->cost.computes && view->cost.converts);
    assert_int_equal(seen.elements, 0);

    const double *got = read_all(f, view, 1001);
    for (size_t row = 0; row < 4; row++)
        for (size_t column = 0; column < 1000; column++)
            assert_true(*got++ == -0.5 * (double)((10 + 3 * row) * COLUMNS + 4000 + column));
    assert_in_range(seen.elements, 4000, 4100);
    assert_int_equal(seen.reach.left, 4000);
    assert_int_equal(seen.reach.right, COLUMNS);
}

static void rows_of_a_transpose_take_one_pass(void **state)
{
    fixture *f = *state;
    static const uint64_t shape[] = {COLUMNS, ROWS}, strides[] = {1, COLUMNS};
    static const size_t rows[] = {4999, 7, 2500, 7, 0, 1800};
    const td_array *transposed = td_gather_strided(&f->arena, f->indices, strides, shape, 2);
    const float *got = read_all(f, plan(f, transposed, NULL, "-1,7,2500,7,0,1800", TD_F32), 99);
    for (size_t i = 0; i < TD_COUNT(rows); i++)
        for (size_t column = 0; column < ROWS; column++)
            assert_true(*got++ == (float)(column * COLUMNS + rows[i]));
    assert_int_equal(seen.backward_reads, 0);
}

static void a_selection_of_a_selection_reads_the_right_elements(void **state)
{
    fixture *f = *state;
    td_selection rows;
    td_region region;
    td_error err;
    assert_int_equal(td_parse_rows(&rows, td_text_of("9,2,250"), &f->arena, &err), TD_OK);
    assert_int_equal(td_select(&region, f->indices, &rows, &f->arena, &err), TD_OK);
    const td_array *chosen = td_gather(&f->arena, region.input, &region.walk, region.shape, 2);
    const float *got = read_all(f, plan(f, chosen, "1:,-1", NULL, TD_F32), 3);
    assert_true(got[0] == 3 * COLUMNS - 1 && got[1] == 251 * COLUMNS - 1);
}

static const char *tag_of(fixture *f, float factor, const char *slice, td_dtype dtype)
{
    char *tag = td_arena_alloc(&f->arena, TD_TAG_DIGITS + 1);
    const td_view *view = plan(f, scale(&f->arena, f->indices, factor), slice, NULL, dtype);
    td_error err;
    assert_int_equal(td_view_tag(tag, view, tag, &err), TD_OK);
    return tag;
}

static void tags_differ_exactly_when_the_bytes_may(void **state)
{
    fixture *f = *state;
    const char *tag = tag_of(f, 2, "0:2", TD_F16);
    assert_string_equal(tag, tag_of(f, 2, ":2,:", TD_F16));
    assert_string_not_equal(tag, tag_of(f, 3, "0:2", TD_F16));
    assert_string_not_equal(tag, tag_of(f, 2, "1:3", TD_F16));
    assert_string_not_equal(tag, tag_of(f, 2, "0:2", TD_BF16));
}

static td_status cancel_after_ten_reads(void *caller, td_error *err)
{
    (void)caller;
    return seen.elements < 10 ? TD_OK : td_fail(err, TD_BAD_REQUEST, "cancelled");
}

static void one_long_read_can_be_cancelled(void **state)
{
    fixture *f = *state;
    const td_view *view = plan(f, f->indices, ":,0", NULL, TD_F32);
    td_reader reader = {&f->engine, .cancel.check = cancel_after_ten_reads};
    float column[ROWS];
    td_error err;
    assert_int_equal(td_view_read(column, view, &reader, 0, sizeof column, &err), TD_BAD_REQUEST);
    assert_int_equal(seen.elements, 10);
    td_reader_close(&reader);
}

static void a_read_past_the_end_is_an_error(void **state)
{
    fixture *f = *state;
    static const uint64_t longer[] = {ROWS + 1, COLUMNS};
    td_array *wrong = (td_array *)scale(&f->arena, f->indices, 1);
    wrong->shape = longer;
    wrong->bytes += sizeof(float) * COLUMNS;
    td_reader reader = td_reader_for(&f->context);
    uint8_t bytes[8];
    td_error err;
    assert_int_equal(
        td_reader_read(bytes, &reader, wrong, f->indices->bytes - 4, 8, wrong->bytes, &err),
        TD_IO_ERROR);
    td_reader_close(&reader);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_new_kind_is_sliced_and_converted_like_any_other),
        TEST(rows_of_a_transpose_take_one_pass),
        TEST(a_selection_of_a_selection_reads_the_right_elements),
        TEST(tags_differ_exactly_when_the_bytes_may),
        TEST(a_read_past_the_end_is_an_error),
        TEST(one_long_read_can_be_cancelled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
