/* The cache: what it keeps, what it evicts, and that a value is made once. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "core/base/cache.h"
#include "core/base/clock.h"
#include "tests/unit/unit.h"

enum { SIZE = 10000, THREADS = 8 };

static atomic_uint made, freed;
static td_cache *cache;

static void note_freed(void *unused)
{
    (void)unused;
    freed++;
}

static td_status make(void *value, td_arena *arena, void *fails, td_error *err)
{
    made++;
    for (int i = 0; i < 100; i++)
        sched_yield();
    memset(value, 7, SIZE);
    TD_TRY(td_arena_defer(arena, note_freed, NULL, err));
    return fails ? td_fail(err, TD_IO_ERROR, "failed") : TD_OK;
}

static const uint8_t *get(uint8_t name, bool is_optional, td_arena *holder)
{
    const void *value;
    td_error err;
    td_cache_maker maker = {make, NULL, SIZE, SIZE, is_optional};
    td_cache_get(&value, cache, &(td_cache_key){{name}}, &maker, holder, &(td_cancel){0}, &err);
    return value;
}

/* Whether it had to be made. */
static bool use(uint8_t name)
{
    unsigned before = made;
    td_arena holder = {0};
    assert_int_equal(get(name, false, &holder)[SIZE - 1], 7);
    td_arena_free(&holder);
    return made > before;
}

static void start(uint64_t capacity)
{
    td_error err;
    made = freed = 0;
    assert_int_equal(td_cache_new(&cache, capacity, &err), TD_OK);
}

static int finish(void **state)
{
    (void)state;
    td_cache_free(cache);
    return made != freed;
}

static void the_least_recently_used_goes_unless_it_is_held(void **state)
{
    (void)state;
    start(SIZE * 7 / 2);
    td_arena holder = {0};
    get('h', false, &holder);
    assert_true(use('a') && use('b') && !use('a') && use('c'));
    assert_true(!use('a') && !use('h') && use('b'));
    assert_in_range(td_cache_bytes(cache), 3 * SIZE, SIZE * 7 / 2);
    td_cache_expire(cache, UINT64_MAX);
    assert_int_equal(made - freed, 1);
    td_arena_free(&holder);
}

static void what_does_not_fit_is_skipped_or_charged_to_its_holder(void **state)
{
    (void)state;
    start(SIZE * 3 / 2);
    td_arena first = {0}, second = {0};
    assert_non_null(get('a', true, &first));
    assert_null(get('b', true, &second));
    assert_non_null(get('b', false, &second));
    assert_true(first.bytes < SIZE && second.bytes > SIZE);
    td_arena_free(&first);
    td_arena_free(&second);
}

static void only_the_latest_oversized_value_stays(void **state)
{
    (void)state;
    start(SIZE / 2);
    assert_true(use('a') && !use('a') && use('b'));
    assert_int_equal(freed, 1);
}

static void a_failure_is_not_remembered(void **state)
{
    (void)state;
    start(4 * SIZE);
    const void *value;
    td_arena holder = {0};
    td_error err;
    td_cache_maker maker = {make, "fails", SIZE, SIZE, false};
    assert_int_equal(
        td_cache_get(&value, cache, &(td_cache_key){{'a'}}, &maker, &holder, &(td_cancel){0}, &err),
        TD_IO_ERROR);
    assert_int_equal(td_cache_bytes(cache), 0);
    assert_true(use('a'));
}

static void *get_all(void *holder)
{
    bool right = true;
    for (uint8_t name = 0; name < 50; name++)
        right &= get(name, false, holder)[SIZE - 1] == 7;
    return right ? holder : NULL;
}

static void threads_that_ask_at_once_make_a_value_once(void **state)
{
    (void)state;
    start(100 * SIZE);
    pthread_t threads[THREADS];
    td_arena holders[THREADS] = {0};
    for (size_t i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, get_all, &holders[i]), 0);
    for (size_t i = 0; i < THREADS; i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
        td_arena_free(&holders[i]);
    }
    assert_int_equal(made, 50);
}

/* Returns how many of the values were in the cache. */
static unsigned pass_over(uint8_t first, uint8_t count)
{
    uint64_t since_ms = td_now_ms() + 1;
    while (td_now_ms() < since_ms)
        sched_yield();
    unsigned hits = 0;
    uint8_t value[SIZE] = {0};
    for (td_cache_key key = {{first}}; key.digest[0] < first + count; key.digest[0]++) {
        if (td_cache_read(value, SIZE, cache, &key)) {
            assert_int_equal(value[0], key.digest[0]);
            hits++;
        }
        value[0] = key.digest[0];
        td_cache_write(cache, &key, value, SIZE, since_ms);
    }
    return hits;
}

static void a_pass_over_too_many_values_keeps_those_that_fit(void **state)
{
    (void)state;
    start(10 * SIZE);
    assert_int_equal(pass_over(0, 12), 0);
    assert_int_equal(pass_over(0, 12), 10);
    assert_int_equal(pass_over(100, 10), 0);
    assert_int_equal(pass_over(100, 10), 10);
}

#define TEST(name) cmocka_unit_test_teardown(name, finish)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(the_least_recently_used_goes_unless_it_is_held),
        TEST(what_does_not_fit_is_skipped_or_charged_to_its_holder),
        TEST(only_the_latest_oversized_value_stays),
        TEST(a_failure_is_not_remembered),
        TEST(threads_that_ask_at_once_make_a_value_once),
        TEST(a_pass_over_too_many_values_keeps_those_that_fit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
