/* The worker pool runs each job once, shares large work, and keeps small work on the caller. */
#include <pthread.h>
#include <stdatomic.h>

#include "core/pool/pool.h"
#include "tests/unit/unit.h"

enum { WORKERS = 4, CALLERS = 6, ROUNDS = 300, MAX_JOBS = 9 };

static int start_pool(void **state)
{
    td_error err;
    return td_pool_new((td_pool **)state, WORKERS, ~0u, NULL, &err);
}

static int stop_pool(void **state)
{
    td_pool_free(*state);
    return 0;
}

static void count_run(void *runs, size_t index)
{
    ((atomic_int *)runs)[index]++;
}

/* Returns non-NULL if a job had not run exactly once by the time that its call returned. */
static void *call_repeatedly(void *pool)
{
    for (size_t round = 0; round < ROUNDS; round++) {
        atomic_int runs[MAX_JOBS] = {0};
        td_pool_run(pool, count_run, runs, round % MAX_JOBS);
        for (size_t i = 0; i < MAX_JOBS; i++)
            if (runs[i] != (i < round % MAX_JOBS))
                return pool;
    }
    return NULL;
}

static void each_job_runs_once_among_many_callers(void **state)
{
    pthread_t callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&callers[i], NULL, call_repeatedly, *state), 0);
    for (size_t i = 0; i < CALLERS; i++) {
        void *failure;
        pthread_join(callers[i], &failure);
        assert_null(failure);
    }
}

typedef struct meeting {
    pthread_barrier_t barrier;
    pthread_t threads[WORKERS];
} meeting;

static void meet(void *context, size_t index)
{
    meeting *m = context;
    m->threads[index] = pthread_self();
    pthread_barrier_wait(&m->barrier);
}

static void jobs_run_at_once_and_the_first_on_the_caller(void **state)
{
    for (unsigned jobs = 1; jobs <= WORKERS; jobs++) {
        meeting m;
        pthread_barrier_init(&m.barrier, NULL, jobs);
        td_pool_run(*state, meet, &m, jobs);
        pthread_barrier_destroy(&m.barrier);
        for (size_t i = 0; i < jobs; i++)
            assert_int_equal(pthread_equal(m.threads[i], pthread_self()) != 0, i == 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_job_runs_once_among_many_callers),
        cmocka_unit_test(jobs_run_at_once_and_the_first_on_the_caller),
    };
    return cmocka_run_group_tests(tests, start_pool, stop_pool);
}
