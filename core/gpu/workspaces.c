#include "core/gpu/workspaces.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>

#include "core/base/clock.h"

struct td_workspaces {
    const td_cuda_driver *driver;
    int ordinal;
    uint64_t max_count, idle_ms;

    pthread_mutex_t lock;
    pthread_cond_t available, sweep;
    td_workspace *idle; /* most recently used first, so that spare ones expire */
    uint64_t count;     /* includes those being made or freed, so that the cap holds */
    unsigned waiting;
    bool stopping;
    pthread_t sweeper;
};

static void workspace_free(const td_cuda_driver *driver, td_workspace *workspace)
{
    if (workspace->device)
        driver->device_free(workspace->device);
    if (workspace->pinned)
        driver->pinned_free(workspace->pinned);
    if (workspace->stream)
        driver->stream_free(workspace->stream);
    free(workspace);
}

static td_cuda_error workspace_new(td_workspace **workspace, const td_cuda_driver *driver)
{
    td_workspace *made = calloc(1, sizeof *made);
    if (!made)
        return "out of host memory";
    td_cuda_error error = driver->device_new(&made->device, TD_WORKSPACE_BYTES);
    if (!error)
        error = driver->pinned_new(&made->pinned, TD_WORKSPACE_BYTES);
    if (!error)
        error = driver->stream_new(&made->stream);
    if (error)
        workspace_free(driver, made);
    else
        *workspace = made;
    return error;
}

/* Frees the idle workspaces from *link on. The lock is held before and after. */
static void free_from(td_workspaces *workspaces, td_workspace **link)
{
    td_workspace *workspace = *link;
    uint64_t freed = 0;
    *link = NULL;
    pthread_mutex_unlock(&workspaces->lock);
    /* On a lost device this and the frees fail, which is harmless. */
    workspaces->driver->use(workspaces->ordinal);
    for (td_workspace *next; workspace; workspace = next, freed++) {
        next = workspace->next;
        workspace_free(workspaces->driver, workspace);
    }
    pthread_mutex_lock(&workspaces->lock);
    workspaces->count -= freed;
    pthread_cond_broadcast(&workspaces->available);
}

static void *sweep(void *argument)
{
    td_workspaces *workspaces = argument;
    pthread_mutex_lock(&workspaces->lock);
    while (!workspaces->stopping) {
        uint64_t now = td_now_ms(), next_due = workspaces->idle_ms;
        td_workspace **link = &workspaces->idle;
        for (; *link && now - (*link)->idle_since < workspaces->idle_ms; link = &(*link)->next)
            next_due = (*link)->idle_since + workspaces->idle_ms - now;
        struct timespec deadline = td_deadline_in(next_due);
        if (*link)
            free_from(workspaces, link);
        else if (workspaces->count)
            pthread_cond_clockwait(&workspaces->sweep, &workspaces->lock, CLOCK_MONOTONIC,
                                   &deadline);
        else
            pthread_cond_wait(&workspaces->sweep, &workspaces->lock);
    }
    pthread_mutex_unlock(&workspaces->lock);
    return NULL;
}

td_status td_workspaces_new(td_workspaces **workspaces, const td_cuda_driver *driver, int ordinal,
                            uint64_t capacity, uint64_t idle_ms, td_error *err)
{
    assert(capacity >= TD_WORKSPACE_BYTES && idle_ms);
    td_workspaces *made = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    *made = (td_workspaces){.driver = driver,
                            .ordinal = ordinal,
                            .max_count = capacity / TD_WORKSPACE_BYTES,
                            .idle_ms = idle_ms,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .available = PTHREAD_COND_INITIALIZER,
                            .sweep = PTHREAD_COND_INITIALIZER};
    int errnum = pthread_create(&made->sweeper, NULL, sweep, made);
    if (errnum) {
        free(made);
        return td_fail_errno(err, errnum, "cannot start a thread");
    }
    *workspaces = made;
    return TD_OK;
}

void td_workspaces_free(td_workspaces *workspaces)
{
    if (!workspaces)
        return;
    pthread_mutex_lock(&workspaces->lock);
    workspaces->stopping = true;
    pthread_cond_signal(&workspaces->sweep);
    pthread_mutex_unlock(&workspaces->lock);
    pthread_join(workspaces->sweeper, NULL);
    td_workspaces_trim(workspaces);
    assert(!workspaces->count);
    free(workspaces);
}

static bool all_in_use(const td_workspaces *workspaces)
{
    return !workspaces->idle && workspaces->count == workspaces->max_count;
}

td_cuda_error td_workspaces_acquire(td_workspace **workspace, td_workspaces *workspaces, bool wait)
{
    *workspace = NULL;
    pthread_mutex_lock(&workspaces->lock);
    /* A caller that only wants an extra workspace yields to those waiting for their first. */
    if (!wait && (workspaces->waiting || all_in_use(workspaces))) {
        pthread_mutex_unlock(&workspaces->lock);
        return NULL;
    }
    workspaces->waiting++;
    while (all_in_use(workspaces))
        pthread_cond_wait(&workspaces->available, &workspaces->lock);
    workspaces->waiting--;
    *workspace = workspaces->idle;
    if (*workspace)
        workspaces->idle = (*workspace)->next;
    else if (workspaces->count++ == 0)
        pthread_cond_signal(&workspaces->sweep);
    pthread_mutex_unlock(&workspaces->lock);

    td_cuda_error error = *workspace ? NULL : workspace_new(workspace, workspaces->driver);
    if (error) {
        pthread_mutex_lock(&workspaces->lock);
        workspaces->count--;
        pthread_cond_signal(&workspaces->available);
        pthread_mutex_unlock(&workspaces->lock);
    }
    return error;
}

void td_workspaces_release(td_workspaces *workspaces, td_workspace *workspace)
{
    pthread_mutex_lock(&workspaces->lock);
    workspace->idle_since = td_now_ms();
    workspace->next = workspaces->idle;
    workspaces->idle = workspace;
    pthread_cond_signal(&workspaces->available);
    pthread_mutex_unlock(&workspaces->lock);
}

void td_workspaces_trim(td_workspaces *workspaces)
{
    pthread_mutex_lock(&workspaces->lock);
    free_from(workspaces, &workspaces->idle);
    pthread_mutex_unlock(&workspaces->lock);
}

uint64_t td_workspaces_bytes(td_workspaces *workspaces)
{
    pthread_mutex_lock(&workspaces->lock);
    uint64_t count = workspaces->count;
    pthread_mutex_unlock(&workspaces->lock);
    return count * TD_WORKSPACE_BYTES;
}

bool td_workspaces_all_in_use(td_workspaces *workspaces)
{
    pthread_mutex_lock(&workspaces->lock);
    bool in_use = all_in_use(workspaces);
    pthread_mutex_unlock(&workspaces->lock);
    return in_use;
}
