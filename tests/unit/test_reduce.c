/* The reducers: plain C against cases worked by hand, and every instruction set against plain C. */
#include <math.h>
#include <string.h>

#include "instruction_sets.h"
#include "kernels/reduce/reduce.h"

enum { MAX_VALUES = 70 };

/* Any NaN equals any other, since which one survives depends on the order of the operands. */
static void expect_same(const double *got, const double *want, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!isnan(got[i]) || !isnan(want[i]))
            assert_memory_equal(&got[i], &want[i], sizeof(double));
}

#define EXPECT_SAME_LANES(field) expect_same(got.field, want.field, TD_LANES)

static uint64_t total(const uint64_t counts[TD_LANES])
{
    uint64_t sum = 0;
    for (size_t lane = 0; lane < TD_LANES; lane++)
        sum += counts[lane];
    return sum;
}

/* Values 0 and 8 share lane 0, and the rest are zero. */
static void two_values_of_a_lane_give_what_they_should(void **state)
{
    (void)state;
    static const double a[9] = {[0] = 3, [8] = -5}, b[9] = {[0] = 1, [8] = 2};
    for (size_t set = 0; set < set_count; set++) {
        td_extent_lanes e = {0};
        sets[set].reduce.extent(&e, a, 9, 2);
        assert_true(e.sum[0] == -4 && e.min[0] == -5 && e.max[0] == 3 && total(e.zeros) == 7);

        td_spread_lanes s = {0};
        int32_t places[9];
        sets[set].reduce.spread(&s, places, a, 9, &(td_ruler){2, 1, 0.5, 10}); /* 5 and -11 */
        assert_true(s.sum[0] == -6 && s.squares[0] == 146 && places[0] == 12 && places[8] == 4);

        td_pair_lanes p = {0};
        sets[set].reduce.pair(&p, a, b, 9, &(td_pair_scales){2, 4, 0.5, 8});
        assert_true(p.aa[0] == 136 && p.bb[0] == 80 && p.ab[0] == -56 && p.gaps[0] == 848);
        assert_true(p.max_a[0] == 5 && p.max_b[0] == 2 && p.max_gap[0] == 7);
    }
}

/* (1 + 2^-30)^2 rounds to 1 + 2^-29. A fused multiply-add would keep its 2^-60. */
static void a_square_is_rounded_before_it_is_added(void **state)
{
    (void)state;
    static const double values[TD_LANES] = {1 + 0x1p-30};
    for (size_t set = 0; set < set_count; set++) {
        td_pair_lanes lanes = {.aa = {-1}};
        sets[set].reduce.pair(&lanes, values, values, TD_LANES, &(td_pair_scales){1, 1, 1, 1});
        assert_true(lanes.aa[0] == 0x1p-29);
    }
}

static void fill_values(double *values, size_t count, bool is_extreme, uint64_t *seed)
{
    static const double edges[] = {0, -0.0, 0x1p-1074, 1e308, -1e308, INFINITY, -INFINITY, NAN};
    for (size_t i = 0; i < count; i++)
        values[i] = random_below(seed, 8) ? (double)(int64_t)next_random(seed) * 0x1p-60
                                          : edges[random_below(seed, is_extreme ? 8 : 3)];
}

/* Each is called twice, so that the second call adds to lanes that are in use. */
static void check_extent(const td_reducers *reducers, const double *values, size_t count)
{
    td_extent_lanes got = {0}, want = {0};
    for (size_t call = 0; call < 2; call++) {
        reducers->extent(&got, values + call, count, 0.25);
        sets[0].reduce.extent(&want, values + call, count, 0.25);
    }
    EXPECT_SAME_LANES(sum);
    EXPECT_SAME_LANES(min);
    EXPECT_SAME_LANES(max);
    assert_int_equal(total(got.zeros), total(want.zeros));
}

static void check_spread(const td_reducers *reducers, const double *values, size_t count)
{
    const td_ruler ruler = {0.5, 0.1, 37.3, 200.7};
    td_spread_lanes got = {0}, want = {0};
    int32_t got_places[MAX_VALUES + TD_LANES] = {0}, want_places[MAX_VALUES + TD_LANES] = {0};
    for (size_t call = 0; call < 2; call++) {
        reducers->spread(&got, got_places, values + call, count, &ruler);
        sets[0].reduce.spread(&want, want_places, values + call, count, &ruler);
    }
    EXPECT_SAME_LANES(sum);
    EXPECT_SAME_LANES(squares);
    assert_memory_equal(got_places, want_places, sizeof want_places);
}

static void check_pair(const td_reducers *reducers, const double *a, const double *b, size_t count)
{
    const td_pair_scales scales = {0.5, 4, 0.25, 16};
    td_pair_lanes got = {0}, want = {0};
    for (size_t call = 0; call < 2; call++) {
        reducers->pair(&got, a + call, b, count, &scales);
        sets[0].reduce.pair(&want, a + call, b, count, &scales);
    }
    EXPECT_SAME_LANES(aa);
    EXPECT_SAME_LANES(bb);
    EXPECT_SAME_LANES(ab);
    EXPECT_SAME_LANES(gaps);
    EXPECT_SAME_LANES(max_a);
    EXPECT_SAME_LANES(max_b);
    EXPECT_SAME_LANES(max_gap);
}

static void every_length_matches_plain_c(void **state)
{
    (void)state;
    uint64_t seed = 1;
    double a[MAX_VALUES + 1], b[MAX_VALUES + 1];
    for (size_t round = 0; round < 20 * (MAX_VALUES + 1); round++) {
        size_t count = round / 20;
        bool is_extreme = round % 2;
        fill_values(a, COUNT(a), is_extreme, &seed);
        fill_values(b, COUNT(b), is_extreme, &seed);
        for (size_t set = 1; set < set_count; set++) {
            check_extent(&sets[set].reduce, a, count);
            check_pair(&sets[set].reduce, a, b, count);
            if (!is_extreme) /* whose places would not fit */
                check_spread(&sets[set].reduce, a, count);
        }
    }
}

static void x86_sets_bring_their_own_reducers(void **state)
{
    (void)state;
    for (size_t set = 1; set < set_count; set++)
        if (sets[set].isa != TD_ISA_NEON)
            assert_true(sets[set].reduce.extent != sets[0].reduce.extent);
}

int main(void)
{
    find_sets();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_values_of_a_lane_give_what_they_should),
        cmocka_unit_test(a_square_is_rounded_before_it_is_added),
        cmocka_unit_test(every_length_matches_plain_c),
        cmocka_unit_test(x86_sets_bring_their_own_reducers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
