/* Admission. A large answer takes buffer memory and, if it is computed, one of a number of turns.
 * It waits for them before its headers are sent, and never after. An answer whose client has
 * stopped reading gives up its turn, and takes it back on top of the limit if the client goes on.
 * It cannot give up its memory, so it is cut short if another request needs that. */
#pragma once

#include <pthread.h>

#include "server/http/connections.h"

/* What one request holds. It begins with nothing but its client. */
typedef struct td_ticket {
    td_connection *connection;
    uint64_t bytes;
    bool converts, is_stalled;
    struct td_ticket *next, **link; /* link is NULL while it holds nothing */
} td_ticket;

typedef struct td_admission_usage {
    uint64_t conversions, stalled, queued, bytes, evicted;
} td_admission_usage;

typedef struct td_admission {
    const td_config *config;
    pthread_mutex_t lock;
    td_admission_usage usage;
    td_ticket *entered;
    struct td_waiter *queue; /* oldest first */
} td_admission;

typedef struct td_need {
    bool turn;
    uint64_t bytes;
    /* Asked now and then during a wait, which its failure ends. */
    td_status (*heed)(void *context, td_error *err);
    void *context;
} td_need;

void td_admission_init(td_admission *admission, const td_config *config);

/* These add to what the ticket holds, or fail with TD_OVERLOADED. */
td_status td_admission_enter(td_admission *admission, td_ticket *ticket, const td_need *need,
                             td_error *err);
/* For memory that is already in use. It does not wait, and may take a share that is kept back from
 * answers that can, so that long listings get through an overload. */
td_status td_admission_charge(td_admission *admission, td_ticket *ticket, uint64_t bytes,
                              td_error *err);
void td_admission_leave(td_admission *admission, td_ticket *ticket);

/* After a sweep of the clients: acts on those that have stalled or gone on. */
void td_admission_sweep(td_admission *admission);
td_admission_usage td_admission_usage_of(td_admission *admission);
