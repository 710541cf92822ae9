/* How a connection's thread shares the cores with the others. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Call it for each small binary response. When many connections each ask for small ranges, a thread
 * that wakes pushes another off its core, and a fifth of the time goes on switching. So such a
 * thread changes to SCHED_BATCH. A lone client keeps its prompt wake-ups. */
void td_pace_small_response(void);

enum { TD_FIRST_STEP_BYTES = 128 * 1024 };

/* Sizes the reads of one streamed response. They start small and grow while they are quick, so that
 * a scattered selection on a slow disk keeps sending. */
typedef struct td_pacer {
    size_t step, max_step;
    uint64_t began_ms;
} td_pacer;

static inline td_pacer td_pacer_for(size_t max_step)
{
    return (td_pacer){TD_FIRST_STEP_BYTES, max_step, 0};
}

/* Returns how much to read now. `cores_are_busy`: there are more conversions than cores. */
size_t td_pacer_begin_read(td_pacer *pacer, bool cores_are_busy);
void td_pacer_end_read(td_pacer *pacer);
