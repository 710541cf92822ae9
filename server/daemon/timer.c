#include "server/daemon/timer.h"

#include <semaphore.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/util.h"
#include "server/daemon/systemd.h"

enum { SWEEP_MS = 250, PINGS_PER_WATCHDOG = 4, PLAN_LIFETIME_MS = 2 * 60 * 1000 };

struct td_timer {
    td_service *service;
    pthread_t thread;
    sem_t stop;
};

static void sweep(td_service *service)
{
    td_connections_sweep(&service->connections);
    td_admission_sweep(&service->admission);
    /* A kept plan holds its model's tables, even after that model has gone from the disk. */
    uint64_t now = td_now_ms();
    td_cache_expire(service->engine.plans, now - td_min(now, PLAN_LIFETIME_MS));

    /* Takes the catalog's lock, so that a deadlock stops the pings and systemd restarts us. */
    td_snapshot *snapshot;
    td_error unused;
    if (td_catalog_snapshot(&snapshot, service->catalog, 0, &unused) == TD_OK)
        td_access_sweep(&service->access, snapshot);
    td_snapshot_unref(snapshot);
}

static void *run(void *argument)
{
    td_timer *timer = argument;
    uint64_t ping_ms = td_ceil_div(td_systemd_watchdog_ms(), PINGS_PER_WATCHDOG), pinged_at = 0;
    for (;;) {
        sweep(timer->service);
        if (ping_ms && td_now_ms() >= pinged_at + ping_ms) {
            td_systemd_alive();
            pinged_at = td_now_ms();
        }
        struct timespec next = td_deadline_in(ping_ms ? td_min(ping_ms, SWEEP_MS) : SWEEP_MS);
        if (sem_clockwait(&timer->stop, CLOCK_MONOTONIC, &next) == 0)
            return NULL;
    }
}

td_status td_timer_start(td_timer **timer, td_service *service, td_error *err)
{
    td_timer *made = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    made->service = service;
    sem_init(&made->stop, 0, 0);
    int errnum = pthread_create(&made->thread, NULL, run, made);
    if (errnum) {
        free(made);
        return td_fail_errno(err, errnum, "cannot start the thread that keeps time");
    }
    *timer = made;
    return TD_OK;
}

void td_timer_stop(td_timer *timer)
{
    if (!timer)
        return;
    sem_post(&timer->stop);
    pthread_join(timer->thread, NULL);
    free(timer);
}
