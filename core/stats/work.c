#include "core/stats/work.h"

typedef struct tasks {
    td_task_fn *task;
    void *context;
    atomic_bool failed;
    td_error *err; /* written by the first to fail */
} tasks;

static void run_task(void *context, size_t index)
{
    tasks *t = context;
    td_error err;
    if (!t->failed && t->task(t->context, index, &err) != TD_OK &&
        !atomic_exchange(&t->failed, true))
        *t->err = err;
}

td_status td_run_tasks(const td_work *work, td_task_fn *task, void *context, size_t count,
                       td_error *err)
{
    tasks t = {.task = task, .context = context, .err = err};
    td_pool_run(work->engine->pool, run_task, &t, count);
    return t.failed ? err->code : TD_OK;
}
