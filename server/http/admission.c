#include "server/http/admission.h"

#include <inttypes.h>

#include "core/base/clock.h"

enum { STALLED_AFTER_MS = 1000, EVICTED_AFTER_MS = 5000, HEED_EVERY_MS = 250, SHARE_KEPT_BACK = 8 };

/* It lives on the stack of the thread that waits. */
typedef struct td_waiter {
    td_ticket *ticket;
    const td_need *need;
    bool admitted;
    pthread_cond_t wake;
    struct td_waiter *next;
} td_waiter;

void td_admission_init(td_admission *admission, const td_config *config)
{
    *admission = (td_admission){.config = config, .lock = PTHREAD_MUTEX_INITIALIZER};
}

/* A request that is alone always fits, or one larger than the limit could never be answered. */
static bool memory_fits(const td_admission *admission, const td_ticket *ticket, uint64_t bytes,
                        uint64_t limit)
{
    return admission->usage.bytes == ticket->bytes || admission->usage.bytes + bytes <= limit;
}

static bool turn_fits(const td_admission *admission, const td_waiter *w)
{
    return !w->need->turn || w->ticket->converts ||
           admission->usage.conversions < admission->config->max_conversions;
}

/* Adds the ticket to the counts with +1, and takes it out with -1. */
static void count(td_admission *admission, const td_ticket *ticket, int sign)
{
    admission->usage.conversions += (uint64_t)(sign * (ticket->converts && !ticket->is_stalled));
    admission->usage.stalled += (uint64_t)(sign * ticket->is_stalled);
    admission->usage.bytes += (uint64_t)sign * ticket->bytes;
}

static uint64_t memory_for_waiters(const td_admission *admission)
{
    return admission->config->buffer_memory - admission->config->buffer_memory / SHARE_KEPT_BACK;
}

static void grant(td_admission *admission, td_ticket *ticket, bool turn, uint64_t bytes)
{
    count(admission, ticket, -1);
    ticket->bytes += bytes;
    ticket->converts |= turn;
    count(admission, ticket, +1);
    if (ticket->link)
        return;
    ticket->link = &admission->entered;
    ticket->next = admission->entered;
    if (ticket->next)
        ticket->next->link = &ticket->next;
    admission->entered = ticket;
}

static bool try_to_admit(td_admission *admission, td_waiter *w)
{
    w->admitted = turn_fits(admission, w) &&
                  memory_fits(admission, w->ticket, w->need->bytes, memory_for_waiters(admission));
    if (w->admitted)
        grant(admission, w->ticket, w->need->turn, w->need->bytes);
    return w->admitted;
}

static void admit_waiters(td_admission *admission)
{
    for (td_waiter *w = admission->queue; w; w = w->next)
        if (!w->admitted && try_to_admit(admission, w))
            pthread_cond_signal(&w->wake);
}

static td_status fail_full(const td_admission *admission, bool lacks_turn, td_error *err)
{
    if (lacks_turn)
        return td_fail(err, TD_OVERLOADED,
                       "%" PRIu64 " conversions are under way, and no turn came free; try again, "
                       "or have --max-conversions raised",
                       admission->usage.conversions);
    return td_fail(err, TD_OVERLOADED,
                   "other answers hold all buffer memory; try again, or have --buffer-memory "
                   "raised");
}

/* The lock is held before and after. */
static td_status wait_in_queue(td_admission *admission, td_waiter *w, td_error *err)
{
    td_waiter **link = &admission->queue;
    while (*link)
        link = &(*link)->next;
    *link = w;
    admission->usage.queued++;

    td_status status = TD_OK;
    uint64_t deadline = td_now_ms() + admission->config->queue_timeout * 1000;
    while (!w->admitted && status == TD_OK && td_now_ms() < deadline) {
        struct timespec next_look = td_deadline_in(HEED_EVERY_MS);
        pthread_cond_clockwait(&w->wake, &admission->lock, CLOCK_MONOTONIC, &next_look);
        status = w->need->heed(w->need->context, err);
    }

    for (link = &admission->queue; *link != w;)
        link = &(*link)->next;
    *link = w->next;
    admission->usage.queued--;
    return status;
}

td_status td_admission_enter(td_admission *admission, td_ticket *ticket, const td_need *need,
                             td_error *err)
{
    td_waiter w = {ticket, need, .wake = PTHREAD_COND_INITIALIZER};
    td_status status = TD_OK;
    pthread_mutex_lock(&admission->lock);
    if (!try_to_admit(admission, &w) && admission->usage.queued < admission->config->max_queue)
        status = wait_in_queue(admission, &w, err);
    if (status == TD_OK && !w.admitted)
        status = fail_full(admission, !turn_fits(admission, &w), err);
    pthread_mutex_unlock(&admission->lock);
    pthread_cond_destroy(&w.wake);
    return status;
}

td_status td_admission_charge(td_admission *admission, td_ticket *ticket, uint64_t bytes,
                              td_error *err)
{
    pthread_mutex_lock(&admission->lock);
    bool fits = memory_fits(admission, ticket, bytes, admission->config->buffer_memory);
    if (fits)
        grant(admission, ticket, false, bytes);
    pthread_mutex_unlock(&admission->lock);
    return fits ? TD_OK : fail_full(admission, false, err);
}

void td_admission_leave(td_admission *admission, td_ticket *ticket)
{
    if (!ticket->bytes) /* every turn comes with memory */
        return;
    pthread_mutex_lock(&admission->lock);
    count(admission, ticket, -1);
    *ticket->link = ticket->next;
    if (ticket->next)
        ticket->next->link = ticket->link;
    *ticket = (td_ticket){.connection = ticket->connection};
    admit_waiters(admission);
    pthread_mutex_unlock(&admission->lock);
}

/* Cuts the answers that have stalled longest, until those who wait for memory will fit. */
static void evict(td_admission *admission)
{
    uint64_t wanted = 0, kept = admission->usage.bytes;
    for (const td_waiter *w = admission->queue; w; w = w->next)
        wanted += !w->admitted && turn_fits(admission, w) ? w->need->bytes : 0;
    for (const td_ticket *ticket = admission->entered; ticket; ticket = ticket->next)
        kept -= ticket->connection->is_cut ? ticket->bytes : 0;
    while (wanted && kept + wanted > memory_for_waiters(admission)) {
        td_ticket *worst = NULL;
        for (td_ticket *ticket = admission->entered; ticket; ticket = ticket->next)
            if (!ticket->connection->is_cut &&
                ticket->connection->stalled_ms >
                    (worst ? worst->connection->stalled_ms : EVICTED_AFTER_MS))
                worst = ticket;
        if (!worst)
            return;
        td_connection_cut(worst->connection);
        kept -= worst->bytes;
        admission->usage.evicted++;
    }
}

void td_admission_sweep(td_admission *admission)
{
    pthread_mutex_lock(&admission->lock);
    for (td_ticket *ticket = admission->entered; ticket; ticket = ticket->next) {
        count(admission, ticket, -1);
        ticket->is_stalled = ticket->connection->stalled_ms > STALLED_AFTER_MS;
        count(admission, ticket, +1);
    }
    admit_waiters(admission);
    evict(admission);
    pthread_mutex_unlock(&admission->lock);
}

td_admission_usage td_admission_usage_of(td_admission *admission)
{
    pthread_mutex_lock(&admission->lock);
    td_admission_usage usage = admission->usage;
    pthread_mutex_unlock(&admission->lock);
    return usage;
}
