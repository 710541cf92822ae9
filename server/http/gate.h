/* Admission. A large answer takes buffer memory and, if it is computed, one of a number of turns.
 * It waits for them before its headers are sent, and never after. An answer whose client has
 * stopped reading gives up its turn, and takes it back on top of the limit if the client goes on.
 * It cannot give up its memory, so it is cut short if another request needs that. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "config/settings.h"

/* What one request holds. Zeroed, it holds nothing. */
typedef struct td_ticket {
    uint64_t bytes;
    int socket;
    bool converts, is_stalled, is_cut;
    _Atomic uint64_t idle_since_ms; /* when it last handed its client a chunk; 0 while it works */
    struct td_ticket *next, **link; /* link is NULL until it has entered */
} td_ticket;

typedef struct td_gate_usage {
    uint64_t conversions, stalled, queued, bytes, evicted;
} td_gate_usage;

typedef struct td_gate {
    const td_config *config;
    pthread_mutex_t lock;
    td_gate_usage usage;
    td_ticket *entered;
    struct td_waiter *queue; /* oldest first */
} td_gate;

typedef struct td_need {
    bool turn;
    uint64_t bytes;
    int socket;
    /* Asked now and then during a wait, which its failure ends. */
    td_status (*heed)(void *context, td_error *err);
    void *context;
} td_need;

void td_gate_init(td_gate *gate, const td_config *config);

/* These add to what the ticket holds, or fail with TD_OVERLOADED. */
td_status td_gate_enter(td_gate *gate, td_ticket *ticket, const td_need *need, td_error *err);
/* For memory that is already in use. It does not wait, and may take a share that is kept back from
 * answers that can, so that long listings get through an overload. */
td_status td_gate_charge(td_gate *gate, td_ticket *ticket, uint64_t bytes, td_error *err);
void td_gate_leave(td_gate *gate, td_ticket *ticket);

/* Notices clients that have stalled or gone on. */
void td_gate_sweep(td_gate *gate);
td_gate_usage td_gate_usage_of(td_gate *gate);
