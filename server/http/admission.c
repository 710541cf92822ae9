#include "server/http/admission.h"

#include <inttypes.h>

#include "core/base/clock.h"
#include "core/base/text.h"

enum { STALLED_AFTER_MS = 1000, EVICTED_AFTER_MS = 5000, CANCEL_CHECK_MS = 250, LIGHT_SHARE = 8 };

/* It lives on the stack of the thread that waits. */
typedef struct td_waiter {
    td_ticket *ticket;
    td_need need;
    bool is_admitted;
    pthread_cond_t wake;
    TAILQ_ENTRY(td_waiter) link;
} td_waiter;

void td_admission_init(td_admission *a, const td_config *config, td_cache *plans)
{
    *a = (td_admission){config, plans, .lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&a->queue);
}

/* Adds the ticket to the usage if `sign` is +1, and subtracts it if -1. */
static void count(td_admission *a, const td_ticket *ticket, int sign)
{
    a->usage.conversions += (uint64_t)(sign * (ticket->has_slot && !ticket->is_stalled));
    a->usage.stalled += (uint64_t)(sign * ticket->is_stalled);
    a->usage.bytes += (uint64_t)sign * ticket->bytes;
}

static void set_ticket(td_admission *a, td_ticket *ticket, bool slot, uint64_t bytes)
{
    if (bytes && !ticket->bytes)
        LIST_INSERT_HEAD(&a->tickets, ticket, link);
    else if (!bytes && ticket->bytes)
        LIST_REMOVE(ticket, link);
    count(a, ticket, -1);
    ticket->bytes = bytes;
    ticket->has_slot = slot;
    ticket->is_stalled &= bytes > 0;
    count(a, ticket, +1);
}

static uint64_t memory_limit(const td_admission *a, bool is_light)
{
    uint64_t plans = td_min(td_cache_bytes(a->plans), td_plan_cache_capacity(a->config));
    uint64_t all = a->config->buffer_memory - (plans - td_min(plans, TD_FREE_PLAN_BYTES));
    return is_light ? all : all - all / LIGHT_SHARE;
}

static bool slot_fits(const td_admission *a, const td_waiter *w)
{
    return !w->need.slot || w->ticket->has_slot ||
           a->usage.conversions < a->config->max_conversions;
}

/* When only waiting requests hold memory, none will come free, so the first goes ahead. That is
 * also how a request that is larger than the limit gets to run. */
static bool memory_fits(const td_admission *a, const td_waiter *w)
{
    return a->usage.bytes == a->waiting_bytes ||
           a->usage.bytes - w->ticket->bytes + w->need.bytes <= memory_limit(a, w->need.is_light);
}

static void start_waiting(td_admission *a, td_waiter *w)
{
    TAILQ_INSERT_TAIL(&a->queue, w, link);
    a->usage.queued++;
    a->waiting_bytes += w->ticket->bytes;
}

static void stop_waiting(td_admission *a, td_waiter *w)
{
    TAILQ_REMOVE(&a->queue, w, link);
    a->usage.queued--;
    a->waiting_bytes -= w->ticket->bytes;
}

static void admit_if_it_fits(td_admission *a, td_waiter *w)
{
    if (!slot_fits(a, w) || !memory_fits(a, w))
        return;
    stop_waiting(a, w);
    set_ticket(a, w->ticket, w->need.slot, w->need.bytes);
    w->is_admitted = true;
    pthread_cond_signal(&w->wake);
}

static void admit_waiters(td_admission *a)
{
    for (td_waiter *w = TAILQ_FIRST(&a->queue), *next; w; w = next) {
        next = TAILQ_NEXT(w, link);
        admit_if_it_fits(a, w);
    }
}

static td_status fail_full(const td_admission *a, const td_waiter *w, td_error *err)
{
    if (!slot_fits(a, w))
        return td_fail(err, TD_OVERLOADED,
                       "no slot came free, with %" PRIu64 " conversion%s under way; try again, "
                       "or have --max-conversions raised",
                       a->usage.conversions, td_plural(a->usage.conversions));
    return td_fail(err, TD_OVERLOADED,
                   "other responses hold all buffer memory; try again, or have --buffer-memory "
                   "raised");
}

/* The lock is held before and after. */
static td_status wait_in_queue(td_admission *a, td_waiter *w, const td_cancel *cancel,
                               td_error *err)
{
    uint64_t deadline = td_limits_now_ms() + a->config->queue_timeout * 1000;
    while (!w->is_admitted && td_limits_now_ms() < deadline) {
        struct timespec next_check = td_deadline_in(CANCEL_CHECK_MS);
        pthread_cond_clockwait(&w->wake, &a->lock, CLOCK_MONOTONIC, &next_check);
        TD_TRY(td_check_cancelled(cancel, err));
    }
    return TD_OK;
}

td_status td_admit(td_admission *a, td_ticket *ticket, td_need need, const td_cancel *cancel,
                   td_error *err)
{
    td_waiter w = {ticket, need, .wake = PTHREAD_COND_INITIALIZER};
    pthread_mutex_lock(&a->lock);
    bool held_any = ticket->bytes > 0;
    set_ticket(a, ticket, ticket->has_slot && need.slot, td_min(ticket->bytes, need.bytes));
    start_waiting(a, &w);
    admit_if_it_fits(a, &w);
    if (held_any) /* it may have freed some, or be the last holder to start waiting */
        admit_waiters(a);

    td_status status = TD_OK;
    if (cancel && a->usage.queued <= a->config->max_queue)
        status = wait_in_queue(a, &w, cancel, err);
    if (!w.is_admitted) {
        stop_waiting(a, &w);
        status = status == TD_OK ? fail_full(a, &w, err) : status;
    }
    pthread_mutex_unlock(&a->lock);
    pthread_cond_destroy(&w.wake);
    return status;
}

void td_admission_release(td_admission *a, td_ticket *ticket, uint64_t kept_bytes)
{
    if (!ticket->bytes)
        return;
    pthread_mutex_lock(&a->lock);
    set_ticket(a, ticket, false, td_min(ticket->bytes, kept_bytes));
    admit_waiters(a);
    pthread_mutex_unlock(&a->lock);
}

/* The response that has stalled longest, if that is long enough to cut it; or NULL. */
static td_ticket *find_victim(const td_admission *a)
{
    td_ticket *ticket, *victim = NULL;
    uint64_t max_stalled_ms = EVICTED_AFTER_MS;
    LIST_FOREACH (ticket, &a->tickets, link)
        if (!ticket->connection->is_cut && ticket->connection->stalled_ms > max_stalled_ms) {
            victim = ticket;
            max_stalled_ms = ticket->connection->stalled_ms;
        }
    return victim;
}

/* Cuts stalled responses until the requests that wait for memory will fit. */
static void evict(td_admission *a)
{
    uint64_t wanted = 0, kept = a->usage.bytes;
    const td_waiter *w;
    td_ticket *ticket;
    TAILQ_FOREACH (w, &a->queue, link)
        wanted += slot_fits(a, w) ? td_max(w->need.bytes - w->ticket->bytes, 1) : 0;
    LIST_FOREACH (ticket, &a->tickets, link)
        kept -= ticket->connection->is_cut ? ticket->bytes : 0;
    while (wanted && kept + wanted > memory_limit(a, false) && (ticket = find_victim(a))) {
        td_connection_cut(ticket->connection);
        kept -= ticket->bytes;
        a->usage.evicted++;
    }
}

void td_admission_sweep(td_admission *a)
{
    pthread_mutex_lock(&a->lock);
    td_ticket *ticket;
    LIST_FOREACH (ticket, &a->tickets, link) {
        count(a, ticket, -1);
        ticket->is_stalled = ticket->connection->stalled_ms > STALLED_AFTER_MS;
        count(a, ticket, +1);
    }
    admit_waiters(a);
    evict(a);
    pthread_mutex_unlock(&a->lock);
}

td_admission_usage td_admission_usage_of(td_admission *a)
{
    pthread_mutex_lock(&a->lock);
    td_admission_usage usage = a->usage;
    pthread_mutex_unlock(&a->lock);
    return usage;
}
