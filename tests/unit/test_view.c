/* The arithmetic of views: walks against a loop that visits one item at a time. */
#include <stdlib.h>
#include <string.h>

#include "core/array/selection.h"
#include "core/base/util.h"
#include "tests/unit/unit.h"

enum { MAX_AXES = 4, GUARD = 0xA5 };

/* A flat array too large to exist, whose every item holds its own index. */
typedef struct counting {
    size_t item_bytes, reads;
    uint64_t end;
} counting;

static td_status read_indices(void *context, uint8_t *dst, uint64_t first, size_t count,
                              td_error *err)
{
    (void)err;
    counting *array = context;
    assert_true(count > 0 && first + count <= array->end);
    array->reads++;
    for (uint64_t i = first; i < first + count; i++, dst += array->item_bytes)
        memcpy(dst, &i, array->item_bytes);
    return TD_OK;
}

static uint64_t locate(const td_walk *walk, uint64_t item)
{
    uint64_t at = 0;
    for (size_t axis = walk->ndim; axis-- > 0; item /= walk->axes[axis].count)
        at += item % walk->axes[axis].count * walk->axes[axis].stride;
    return walk->starts[item] + at;
}

static uint64_t count_items(const td_walk *walk)
{
    uint64_t count = walk->start_count;
    for (size_t axis = 0; axis < walk->ndim; axis++)
        count *= walk->axes[axis].count;
    return count;
}

/* Gathers a range through `walk`, checks it against `model`, and returns the number of reads. */
static size_t check_gather(const td_walk *walk, const td_walk *model, size_t size, uint64_t first,
                           size_t count)
{
    counting array = {.item_bytes = size};
    for (size_t i = 0; i < count; i++)
        array.end = td_max(array.end, locate(model, first + i) + 1);
    td_scratch span = {0};
    td_error err;
    uint8_t *got = test_malloc(count * size + 1);
    got[count * size] = GUARD;
    td_items items = {read_indices, &array, size, &span};
    assert_int_equal(td_walk_gather(got, walk, &items, first, count, &err), TD_OK);
    for (size_t i = 0; i < count; i++)
        assert_memory_equal(got + i * size, &(uint64_t){locate(model, first + i)}, size);
    assert_int_equal(got[count * size], GUARD);
    test_free(got);
    free(span.data);
    return array.reads;
}

static void random_walks_gather_what_a_loop_visits(void **state)
{
    (void)state;
    static const uint64_t strides[] = {0, 1, 1, 2, 7, 300, 1500, 9000, 70000};
    uint64_t seed = 1;
    for (int round = 0; round < 1500; round++) {
        uint64_t starts[3];
        td_axis axes[MAX_AXES], simpler[MAX_AXES];
        td_walk walk = {starts, 1 + random_below(&seed, 3), axes,
                        random_below(&seed, MAX_AXES + 1)};
        for (size_t i = 0; i < walk.start_count; i++)
            starts[i] = random_below(&seed, 1000);
        for (size_t i = walk.ndim; i-- > 0;) {
            axes[i].count = 1 + random_below(&seed, walk.ndim > 2 ? 7 : 60);
            bool runs_on = i + 1 < walk.ndim && random_below(&seed, 3) == 0;
            axes[i].stride = runs_on ? axes[i + 1].count * axes[i + 1].stride
                                     : strides[random_below(&seed, TD_COUNT(strides))];
        }
        td_walk simple = {starts, walk.start_count, memcpy(simpler, axes, walk.ndim * sizeof *axes),
                          walk.ndim};
        td_walk_simplify(&simple);

        uint64_t total = count_items(&walk), first = random_below(&seed, total);
        size_t size = 2 + random_below(&seed, 7);
        check_gather(&simple, &walk, size, first,
                     1 + random_below(&seed, td_min(total - first, 600)));
    }
}

static void near_runs_share_a_read_and_far_ones_do_not(void **state)
{
    (void)state;
    uint64_t start = 0;
    td_axis every_other[] = {{20000, 2}}, far_rows[] = {{10, 100000}, {16, 1}};
    td_axis transposed[] = {{8, 1}, {50, 100000}};
    td_walk walk = {&start, 1, every_other, 1};
    assert_int_equal(check_gather(&walk, &walk, 4, 0, 20000), 1);
    walk = (td_walk){&start, 1, far_rows, 2};
    assert_int_equal(check_gather(&walk, &walk, 4, 0, 160), 10);
    walk = (td_walk){&start, 1, transposed, 2};
    assert_int_equal(check_gather(&walk, &walk, 4, 0, 400), 50);
}

static void a_slice_is_in_blocks_exactly_when_it_cuts_none(void **state)
{
    (void)state;
    static const struct {
        const char *slice;
        bool whole, run;
        uint64_t first_block, blocks;
    } cases[] = {
        {"...", true, true, 0, 24},     {"2", true, true, 8, 4},
        {"1:3,:", true, true, 4, 8},    {"-1,32:96", true, true, 21, 2},
        {":,96:", true, false, 3, 6},   {"::5", true, false, 0, 8},
        {":,1:33", false, false, 0, 0}, {":,:33", false, false, 0, 0},
        {":,::2", false, false, 0, 0},  {"0,0", false, false, 0, 0},
    };
    td_array array = {&(td_array_ops){0}, TD_Q8_0, 2, .shape = (const uint64_t[]){6, 128}};
    td_arena arena = {0};
    for (size_t i = 0; i < TD_COUNT(cases); i++) {
        td_selection selection;
        td_region s;
        td_error err;
        assert_int_equal(td_parse_slice(&selection, td_text_of(cases[i].slice), &arena, &err),
                         TD_OK);
        assert_int_equal(td_select(&s, &array, &selection, &arena, &err), TD_OK);
        assert_int_equal(td_walk_in_blocks(&s.walk, 32), cases[i].whole);
        if (!cases[i].whole)
            continue;
        assert_int_equal(td_walk_is_run(&s.walk), cases[i].run);
        assert_int_equal(s.walk.starts[0], cases[i].first_block);
        assert_int_equal(count_items(&s.walk), cases[i].blocks);
    }
    td_arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_walks_gather_what_a_loop_visits),
        cmocka_unit_test(near_runs_share_a_read_and_far_ones_do_not),
        cmocka_unit_test(a_slice_is_in_blocks_exactly_when_it_cuts_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
