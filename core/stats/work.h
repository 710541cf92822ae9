/* Long work on the pool: tasks that can fail, and that stop when whoever asked says so. */
#pragma once

#include "core/base/cache.h"
#include "core/view/view.h"

/* How many tensors to hand over at a time: enough to keep every worker busy, in bounded memory. */
enum { TD_BATCH_TENSORS = 256 };

typedef struct td_work {
    const td_engine *engine;
    td_cache *cache; /* or NULL */
    /* Called from any thread after each chunk, with about how many stored bytes that was. Its
     * failure ends the work. */
    td_status (*heed)(void *context, uint64_t bytes, td_error *err);
    void *context;
} td_work;

/* Runs task(context, i) for every i below count, in any order and thread. After a failure no more
 * are begun. A task may run tasks of its own. */
typedef td_status td_task_fn(void *context, size_t index, td_error *err);
td_status td_run_tasks(const td_work *work, td_task_fn *task, void *context, size_t count,
                       td_error *err);

/* Whether a failure is the tensor's own, so that work on the others can go on. */
static inline bool td_is_tensor_error(td_status status)
{
    return status == TD_UNSUPPORTED_DTYPE || status == TD_NEEDS_SCALES ||
           status == TD_INVALID_MODEL;
}
