#include "server/http/pacing.h"

#include <sched.h>
#include <stdatomic.h>

#include "core/base/clock.h"
#include "core/base/util.h"

enum {
    /* A thread is one of many if, while it sent ROUND responses, all threads together sent at least
     * MANY * ROUND. */
    ROUND = 32,
    MANY = 4,
    MIN_STEP_BYTES = 4 * 1024,
    BUSY_STEP_BYTES = 256 * 1024,
    SLOW_READ_MS = 250,
};

void td_pace_small_response(void)
{
    static atomic_uint all_responses;
    static _Thread_local unsigned own_responses, round_began;
    static _Thread_local bool is_batch;

    unsigned now = atomic_fetch_add_explicit(&all_responses, 1, memory_order_relaxed);
    if (own_responses++ % ROUND != 0)
        return;
    bool is_one_of_many = own_responses > 1 && now - round_began >= MANY * ROUND;
    round_began = now;
    /* A policy that the operator chose is left alone. */
    if (is_one_of_many == is_batch || (!is_batch && sched_getscheduler(0) != SCHED_OTHER))
        return;
    if (sched_setscheduler(0, is_one_of_many ? SCHED_BATCH : SCHED_OTHER,
                           &(struct sched_param){0}) == 0)
        is_batch = is_one_of_many;
}

/* With busy cores there is no worker to share a chunk with, and each conversion would keep its core
 * for milliseconds. Short steps and a yield between them let small requests through. */
size_t td_pacer_begin_read(td_pacer *pacer, bool cores_are_busy)
{
    if (cores_are_busy)
        sched_yield();
    pacer->began_ms = td_now_ms();
    return cores_are_busy ? td_min(pacer->step, BUSY_STEP_BYTES) : pacer->step;
}

void td_pacer_end_read(td_pacer *pacer)
{
    pacer->step = td_now_ms() - pacer->began_ms > SLOW_READ_MS
                      ? td_max(pacer->step / 2, MIN_STEP_BYTES)
                      : td_min(pacer->step * 2, pacer->max_step);
}
