#include "core/stats/check.h"

static td_status read_tensor(td_check *item, const td_work *work, td_error *err)
{
    const td_subject *subject = &item->subject;
    td_status status = td_outline_of(&item->outline, work, subject, false, err);
    if (status == TD_OK && item->outline.is_real)
        return td_summarize(&item->summary, work, subject, &item->outline, 1, err);
    if (status != TD_OK)
        item->error = *err;
    if (status != TD_OK && !td_check_is_undecoded(item))
        return status;
    status = td_pass_stored(NULL, work, subject, err);
    return status == TD_UNSUPPORTED_DTYPE ? td_pass_unknown(work, &subject->entry, err) : status;
}

typedef struct batch {
    td_check *items;
    const td_work *work;
} batch;

static td_status run_check(void *context, size_t index, td_error *err)
{
    const batch *b = context;
    td_status status = read_tensor(&b->items[index], b->work, err);
    if (status == TD_OK || status == TD_NO_MEMORY)
        return status;
    b->items[index].error = *err;
    return TD_OK;
}

td_status td_check_run(td_check *items, size_t count, const td_work *work, td_error *err)
{
    return td_run_tasks(work, run_check, &(batch){items, work}, count, err);
}
