#include "core/gpu/lanes.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>

#include "core/base/clock.h"

struct td_lanes {
    const td_cuda_driver *driver;
    int ordinal;
    uint64_t most, idle_ms;

    pthread_mutex_t lock;
    pthread_cond_t available, sweep;
    td_lane *idle;  /* the last used first, so that a light load lets the others grow old */
    uint64_t count; /* from before a lane is made until after it is freed, so the cap holds */
    unsigned waiting;
    bool stopping;
    pthread_t sweeper;
};

static void lane_free(const td_cuda_driver *driver, td_lane *lane)
{
    if (lane->device)
        driver->device_free(lane->device);
    if (lane->pinned)
        driver->pinned_free(lane->pinned);
    if (lane->stream)
        driver->stream_free(lane->stream);
    free(lane);
}

static td_cuda_fault lane_new(td_lane **lane, const td_cuda_driver *driver)
{
    td_lane *made = calloc(1, sizeof *made);
    if (!made)
        return "out of host memory";
    td_cuda_fault fault = driver->device_new(&made->device, TD_LANE_BYTES);
    if (!fault)
        fault = driver->pinned_new(&made->pinned, TD_LANE_BYTES);
    if (!fault)
        fault = driver->stream_new(&made->stream);
    if (fault)
        lane_free(driver, made);
    else
        *lane = made;
    return fault;
}

/* Frees the idle lanes from *link on. The lock is held before and after. */
static void free_from(td_lanes *lanes, td_lane **link)
{
    td_lane *lane = *link;
    uint64_t freed = 0;
    *link = NULL;
    pthread_mutex_unlock(&lanes->lock);
    /* If the device is lost this fails, as do the frees, and there is no more to be done. */
    lanes->driver->use(lanes->ordinal);
    for (td_lane *next; lane; lane = next, freed++) {
        next = lane->next;
        lane_free(lanes->driver, lane);
    }
    pthread_mutex_lock(&lanes->lock);
    lanes->count -= freed;
    pthread_cond_broadcast(&lanes->available);
}

static void *sweep(void *argument)
{
    td_lanes *lanes = argument;
    pthread_mutex_lock(&lanes->lock);
    while (!lanes->stopping) {
        uint64_t now = td_now_ms(), next_due = lanes->idle_ms;
        td_lane **link = &lanes->idle;
        for (; *link && now - (*link)->idle_since < lanes->idle_ms; link = &(*link)->next)
            next_due = (*link)->idle_since + lanes->idle_ms - now;
        struct timespec deadline = td_deadline_in(next_due);
        if (*link)
            free_from(lanes, link);
        else if (lanes->count)
            pthread_cond_clockwait(&lanes->sweep, &lanes->lock, CLOCK_MONOTONIC, &deadline);
        else
            pthread_cond_wait(&lanes->sweep, &lanes->lock);
    }
    pthread_mutex_unlock(&lanes->lock);
    return NULL;
}

td_status td_lanes_new(td_lanes **lanes, const td_cuda_driver *driver, int ordinal,
                       uint64_t capacity, uint64_t idle_ms, td_error *err)
{
    assert(capacity >= TD_LANE_BYTES && idle_ms);
    td_lanes *made = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    *made = (td_lanes){.driver = driver,
                       .ordinal = ordinal,
                       .most = capacity / TD_LANE_BYTES,
                       .idle_ms = idle_ms,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .available = PTHREAD_COND_INITIALIZER,
                       .sweep = PTHREAD_COND_INITIALIZER};
    int errnum = pthread_create(&made->sweeper, NULL, sweep, made);
    if (errnum) {
        free(made);
        return td_fail_errno(err, errnum, "cannot start a thread");
    }
    *lanes = made;
    return TD_OK;
}

void td_lanes_free(td_lanes *lanes)
{
    if (!lanes)
        return;
    pthread_mutex_lock(&lanes->lock);
    lanes->stopping = true;
    pthread_cond_signal(&lanes->sweep);
    pthread_mutex_unlock(&lanes->lock);
    pthread_join(lanes->sweeper, NULL);
    td_lanes_trim(lanes);
    assert(!lanes->count);
    free(lanes);
}

static bool all_taken(const td_lanes *lanes)
{
    return !lanes->idle && lanes->count == lanes->most;
}

td_cuda_fault td_lanes_take(td_lane **lane, td_lanes *lanes, bool wait)
{
    *lane = NULL;
    pthread_mutex_lock(&lanes->lock);
    /* One conversion's second lane does not come before another's first. */
    if (!wait && (lanes->waiting || all_taken(lanes))) {
        pthread_mutex_unlock(&lanes->lock);
        return NULL;
    }
    lanes->waiting++;
    while (all_taken(lanes))
        pthread_cond_wait(&lanes->available, &lanes->lock);
    lanes->waiting--;
    *lane = lanes->idle;
    if (*lane)
        lanes->idle = (*lane)->next;
    else if (lanes->count++ == 0)
        pthread_cond_signal(&lanes->sweep);
    pthread_mutex_unlock(&lanes->lock);

    td_cuda_fault fault = *lane ? NULL : lane_new(lane, lanes->driver);
    if (fault) {
        pthread_mutex_lock(&lanes->lock);
        lanes->count--;
        pthread_cond_signal(&lanes->available);
        pthread_mutex_unlock(&lanes->lock);
    }
    return fault;
}

void td_lanes_give_back(td_lanes *lanes, td_lane *lane)
{
    pthread_mutex_lock(&lanes->lock);
    lane->idle_since = td_now_ms();
    lane->next = lanes->idle;
    lanes->idle = lane;
    pthread_cond_signal(&lanes->available);
    pthread_mutex_unlock(&lanes->lock);
}

void td_lanes_trim(td_lanes *lanes)
{
    pthread_mutex_lock(&lanes->lock);
    free_from(lanes, &lanes->idle);
    pthread_mutex_unlock(&lanes->lock);
}

uint64_t td_lanes_bytes(td_lanes *lanes)
{
    pthread_mutex_lock(&lanes->lock);
    uint64_t count = lanes->count;
    pthread_mutex_unlock(&lanes->lock);
    return count * TD_LANE_BYTES;
}

bool td_lanes_all_taken(td_lanes *lanes)
{
    pthread_mutex_lock(&lanes->lock);
    bool taken = all_taken(lanes);
    pthread_mutex_unlock(&lanes->lock);
    return taken;
}
