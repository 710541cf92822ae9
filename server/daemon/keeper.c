#include "server/daemon/keeper.h"

#include <semaphore.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/util.h"
#include "server/daemon/systemd.h"

enum { SWEEP_MS = 250, FEEDS_PER_WATCHDOG = 4 };

struct td_keeper {
    td_service *service;
    pthread_t thread;
    sem_t stop;
};

static void sweep(td_service *service)
{
    td_clients_sweep(&service->clients);
    td_gate_sweep(&service->gate);
    td_snapshot *snapshot;
    td_error unused;
    if (td_catalog_snapshot(&snapshot, service->catalog, 0, &unused) == TD_OK)
        td_snapshot_unref(snapshot);
}

static void *keep_time(void *argument)
{
    td_keeper *keeper = argument;
    uint64_t feed_ms = td_ceil_div(td_systemd_watchdog_ms(), FEEDS_PER_WATCHDOG), fed_at = 0;
    for (;;) {
        sweep(keeper->service);
        if (feed_ms && td_now_ms() >= fed_at + feed_ms) {
            td_systemd_alive();
            fed_at = td_now_ms();
        }
        struct timespec next = td_deadline_in(feed_ms ? td_min(feed_ms, SWEEP_MS) : SWEEP_MS);
        if (sem_clockwait(&keeper->stop, CLOCK_MONOTONIC, &next) == 0)
            return NULL;
    }
}

td_status td_keeper_start(td_keeper **keeper, td_service *service, td_error *err)
{
    td_keeper *made = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    made->service = service;
    sem_init(&made->stop, 0, 0);
    int errnum = pthread_create(&made->thread, NULL, keep_time, made);
    if (errnum) {
        free(made);
        return td_fail_errno(err, errnum, "cannot start the thread that keeps time");
    }
    *keeper = made;
    return TD_OK;
}

void td_keeper_stop(td_keeper *keeper)
{
    if (!keeper)
        return;
    sem_post(&keeper->stop);
    pthread_join(keeper->thread, NULL);
    free(keeper);
}
