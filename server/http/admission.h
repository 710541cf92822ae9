/* Admission. Before a request plans, computes or buffers anything large, it gets buffer memory for
 * that and, to compute, one of a number of conversion slots. It may wait for them before its
 * headers are sent, and never after.
 *
 * If a client stops reading for a second, its slot goes to another request. If the client reads
 * again it continues at once, so the limit can be exceeded briefly. Its memory cannot be lent, so
 * after five seconds its response is cut short if another request needs that memory. */
#pragma once

#include "core/base/cache.h"
#include "core/base/util.h"
#include "server/http/connections.h"

enum { TD_FREE_PLAN_BYTES = 16 << 20 };

static inline uint64_t td_plan_cache_capacity(const td_config *config)
{
    return td_max(config->buffer_memory / 4, TD_FREE_PLAN_BYTES);
}

/* What one request holds. It begins with nothing but its connection. */
typedef struct td_ticket {
    td_connection *connection;
    uint64_t bytes;
    bool has_slot, is_stalled;
    LIST_ENTRY(td_ticket) link; /* while it holds any bytes */
} td_ticket;

typedef struct td_admission_usage {
    uint64_t conversions, stalled, queued, bytes, evicted;
} td_admission_usage;

typedef struct td_admission {
    const td_config *config;
    td_cache *plans; /* which count as buffer memory too, beyond TD_FREE_PLAN_BYTES */
    pthread_mutex_t lock;
    td_admission_usage usage;
    uint64_t waiting_bytes; /* held by the requests in the queue */
    LIST_HEAD(, td_ticket) tickets;
    TAILQ_HEAD(, td_waiter) queue; /* oldest first */
} td_admission;

/* The total that a ticket should hold, including what it holds already. */
typedef struct td_need {
    uint64_t bytes;
    bool slot; /* if set, `bytes` must not be 0 */
    /* It is for a plan, a listing or a request's body. An eighth of the memory is kept for those,
     * so that they get through while downloads fill the rest. */
    bool is_light;
} td_need;

void td_admission_init(td_admission *admission, const td_config *config, td_cache *plans);

/* Makes the ticket hold what it needs, or fails with TD_OVERLOADED. It waits in the queue unless
 * `cancel` is NULL. */
td_status td_admit(td_admission *admission, td_ticket *ticket, td_need need,
                   const td_cancel *cancel, td_error *err);
/* Gives up the slot, and all memory beyond `kept_bytes`. */
void td_admission_release(td_admission *admission, td_ticket *ticket, uint64_t kept_bytes);

/* Call it after td_connections_sweep. Frees the slots of stalled responses, counts those that have
 * resumed, and evicts stalled ones if the queue needs their memory. */
void td_admission_sweep(td_admission *admission);
td_admission_usage td_admission_usage_of(td_admission *admission);
