#include "server/http/pacing.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>

/* A thread is in a crowd if, while it gave ROUND answers, all threads gave CROWD times as many. */
enum { ROUND = 32, CROWD = 4 };

void td_crowd_note_answer(void)
{
    static atomic_uint all_answers;
    static _Thread_local unsigned own_answers, round_began;
    static _Thread_local bool yielding;

    unsigned now = atomic_fetch_add_explicit(&all_answers, 1, memory_order_relaxed);
    if (own_answers++ % ROUND != 0)
        return;
    bool crowded = own_answers > 1 && now - round_began >= CROWD * ROUND;
    round_began = now;
    /* A policy that the operator chose is left alone. */
    if (crowded != yielding && (yielding || sched_getscheduler(0) == SCHED_OTHER) &&
        sched_setscheduler(0, crowded ? SCHED_BATCH : SCHED_OTHER, &(struct sched_param){0}) == 0)
        yielding = crowded;
}
