#include "server/http/gate.h"

#include <inttypes.h>
#include <sys/socket.h>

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

void td_gate_init(td_gate *gate, const td_config *config)
{
    *gate = (td_gate){.config = config, .lock = PTHREAD_MUTEX_INITIALIZER};
}

/* A request that is alone always fits, or one larger than the limit could never be answered. */
static bool memory_fits(const td_gate *gate, const td_ticket *ticket, uint64_t bytes,
                        uint64_t limit)
{
    return gate->usage.bytes == ticket->bytes || gate->usage.bytes + bytes <= limit;
}

static bool turn_fits(const td_gate *gate, const td_waiter *w)
{
    return !w->need->turn || w->ticket->converts ||
           gate->usage.conversions < gate->config->max_conversions;
}

/* Adds the ticket to the counts with +1, and takes it out with -1. */
static void count(td_gate *gate, const td_ticket *ticket, int sign)
{
    gate->usage.conversions += (uint64_t)(sign * (ticket->converts && !ticket->is_stalled));
    gate->usage.stalled += (uint64_t)(sign * ticket->is_stalled);
    gate->usage.bytes += (uint64_t)sign * ticket->bytes;
}

static uint64_t memory_for_waiters(const td_gate *gate)
{
    return gate->config->buffer_memory - gate->config->buffer_memory / SHARE_KEPT_BACK;
}

static bool try_to_admit(td_gate *gate, td_waiter *w)
{
    td_ticket *ticket = w->ticket;
    if (!turn_fits(gate, w) || !memory_fits(gate, ticket, w->need->bytes, memory_for_waiters(gate)))
        return false;
    count(gate, ticket, -1);
    ticket->bytes += w->need->bytes;
    ticket->converts |= w->need->turn;
    ticket->socket = w->need->socket;
    count(gate, ticket, +1);
    if (!ticket->link) {
        ticket->link = &gate->entered;
        ticket->next = gate->entered;
        if (ticket->next)
            ticket->next->link = &ticket->next;
        gate->entered = ticket;
    }
    return w->admitted = true;
}

static void admit_waiters(td_gate *gate)
{
    for (td_waiter *w = gate->queue; w; w = w->next)
        if (!w->admitted && try_to_admit(gate, w))
            pthread_cond_signal(&w->wake);
}

static td_status fail_full(const td_gate *gate, bool lacks_turn, td_error *err)
{
    if (lacks_turn)
        return td_fail(err, TD_OVERLOADED,
                       "%" PRIu64 " conversions are under way, and no turn came free; try again, "
                       "or have --max-conversions raised",
                       gate->usage.conversions);
    return td_fail(err, TD_OVERLOADED,
                   "other answers hold all buffer memory; try again, or have --buffer-memory "
                   "raised");
}

/* The lock is held before and after. */
static td_status wait_in_queue(td_gate *gate, td_waiter *w, td_error *err)
{
    td_waiter **link = &gate->queue;
    while (*link)
        link = &(*link)->next;
    *link = w;
    gate->usage.queued++;

    td_status status = TD_OK;
    uint64_t deadline = td_now_ms() + gate->config->queue_timeout * 1000;
    while (!w->admitted && status == TD_OK && td_now_ms() < deadline) {
        struct timespec next_look = td_deadline_in(HEED_EVERY_MS);
        pthread_cond_clockwait(&w->wake, &gate->lock, CLOCK_MONOTONIC, &next_look);
        status = w->need->heed(w->need->context, err);
    }

    for (link = &gate->queue; *link != w;)
        link = &(*link)->next;
    *link = w->next;
    gate->usage.queued--;
    return status;
}

td_status td_gate_enter(td_gate *gate, td_ticket *ticket, const td_need *need, td_error *err)
{
    td_waiter w = {ticket, need, .wake = PTHREAD_COND_INITIALIZER};
    td_status status = TD_OK;
    pthread_mutex_lock(&gate->lock);
    if (!try_to_admit(gate, &w) && gate->usage.queued < gate->config->max_queue)
        status = wait_in_queue(gate, &w, err);
    if (status == TD_OK && !w.admitted)
        status = fail_full(gate, !turn_fits(gate, &w), err);
    pthread_mutex_unlock(&gate->lock);
    pthread_cond_destroy(&w.wake);
    return status;
}

td_status td_gate_charge(td_gate *gate, td_ticket *ticket, uint64_t bytes, td_error *err)
{
    pthread_mutex_lock(&gate->lock);
    bool fits = memory_fits(gate, ticket, bytes, gate->config->buffer_memory);
    ticket->bytes += fits ? bytes : 0;
    gate->usage.bytes += fits ? bytes : 0;
    pthread_mutex_unlock(&gate->lock);
    return fits ? TD_OK : fail_full(gate, false, err);
}

void td_gate_leave(td_gate *gate, td_ticket *ticket)
{
    if (!ticket->bytes) /* every turn comes with memory */
        return;
    pthread_mutex_lock(&gate->lock);
    count(gate, ticket, -1);
    if (ticket->link) {
        *ticket->link = ticket->next;
        if (ticket->next)
            ticket->next->link = ticket->link;
    }
    admit_waiters(gate);
    pthread_mutex_unlock(&gate->lock);
    *ticket = (td_ticket){0};
}

static uint64_t idle_ms(const td_ticket *ticket, uint64_t now)
{
    uint64_t since = ticket->idle_since_ms;
    return since && since < now ? now - since : 0;
}

/* Cuts the answers that have stalled longest, until those who wait for memory will fit. */
static void evict(td_gate *gate, uint64_t now)
{
    uint64_t wanted = 0, kept = gate->usage.bytes;
    for (const td_waiter *w = gate->queue; w; w = w->next)
        wanted += !w->admitted && turn_fits(gate, w) ? w->need->bytes : 0;
    for (const td_ticket *ticket = gate->entered; ticket; ticket = ticket->next)
        kept -= ticket->is_cut ? ticket->bytes : 0;
    while (wanted && kept + wanted > memory_for_waiters(gate)) {
        td_ticket *worst = NULL;
        for (td_ticket *ticket = gate->entered; ticket; ticket = ticket->next)
            if (!ticket->is_cut &&
                idle_ms(ticket, now) > (worst ? idle_ms(worst, now) : EVICTED_AFTER_MS))
                worst = ticket;
        if (!worst)
            return;
        shutdown(worst->socket, SHUT_RDWR);
        worst->is_cut = true;
        kept -= worst->bytes;
        gate->usage.evicted++;
    }
}

void td_gate_sweep(td_gate *gate)
{
    uint64_t now = td_now_ms();
    pthread_mutex_lock(&gate->lock);
    for (td_ticket *ticket = gate->entered; ticket; ticket = ticket->next) {
        count(gate, ticket, -1);
        ticket->is_stalled = idle_ms(ticket, now) > STALLED_AFTER_MS;
        count(gate, ticket, +1);
    }
    admit_waiters(gate);
    evict(gate, now);
    pthread_mutex_unlock(&gate->lock);
}

td_gate_usage td_gate_usage_of(td_gate *gate)
{
    pthread_mutex_lock(&gate->lock);
    td_gate_usage usage = gate->usage;
    pthread_mutex_unlock(&gate->lock);
    return usage;
}
