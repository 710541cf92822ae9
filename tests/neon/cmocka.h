/* The little of cmocka that the kernel tests use. The library cannot be installed for arm64
 * without adding that architecture to the whole system. The first failure ends the program. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CMUnitTest {
    const char *name;
    void (*run)(void **state);
};

static inline void check(int holds, const char *claim, int line)
{
    if (!holds) {
        fprintf(stderr, "line %d: failed: %s\n", line, claim);
        exit(EXIT_FAILURE);
    }
}

static inline int run_tests(const struct CMUnitTest *tests, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        tests[i].run(NULL);
        printf("passed: %s\n", tests[i].name);
    }
    return EXIT_SUCCESS;
}

#define print_error(...) fprintf(stderr, __VA_ARGS__)
#define assert_true(claim) check(claim, #claim, __LINE__)
#define assert_non_null(pointer) assert_true((pointer) != NULL)
#define assert_int_equal(a, b) assert_true((a) == (b))
#define assert_memory_equal(a, b, size) assert_true(memcmp(a, b, size) == 0)
#define cmocka_unit_test(test) ((struct CMUnitTest){#test, test})
#define cmocka_run_group_tests(tests, setup, teardown) \
    run_tests(tests, sizeof(tests) / sizeof *(tests))
