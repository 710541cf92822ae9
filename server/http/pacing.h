/* When many connections each ask for small ranges, a thread that wakes pushes another off its core,
 * and a fifth of the time goes on switching. A thread in such a crowd waits its turn instead
 * (SCHED_BATCH). A lone client, and one that asks for anything else, keeps its prompt wake-ups. */
#pragma once

/* Called by a connection's thread for each small binary answer. */
void td_crowd_note_answer(void);
