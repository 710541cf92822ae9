#include "server/http/guard.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <unistd.h>

#include "core/base/buffer.h"
#include "core/base/log.h"

/* inotify wakes the guard at the first write. The tick is for file systems where it sees nothing.
 */
enum { TICK_MS = 200 };

struct td_guard {
    pthread_t thread;
    int wake, inotify; /* inotify may be -1 */
    pthread_mutex_t lock;
    td_transfer *transfers;
    /* Files are touched without the lock, so that a hung mount holds up only its own transfers. */
    const td_transfer *checking;
    pthread_cond_t checked;
    unsigned adding;   /* transfers that may have a watch, and are not yet listed */
    td_buffer watches; /* int; kept until the next tick, since the same file is often asked again */
    bool ticking, stopping;
};

static void check(td_transfer *transfer)
{
    td_error err;
    if (transfer->cut || td_file_check_unwritten(transfer->file, transfer->fd, &err) == TD_OK)
        return;
    shutdown(transfer->socket, SHUT_RDWR);
    transfer->cut = true;
    td_log_warning("cut an answer short: %s", err.message);
}

/* The lock is held before and after. */
static void check_all(td_guard *guard)
{
    for (td_transfer *transfer = guard->transfers; transfer; transfer = transfer->next) {
        guard->checking = transfer;
        pthread_mutex_unlock(&guard->lock);
        check(transfer);
        pthread_mutex_lock(&guard->lock);
        guard->checking = NULL;
        pthread_cond_broadcast(&guard->checked);
    }
}

static void drop_idle_watches(td_guard *guard)
{
    int *watches = TD_ITEMS(&guard->watches, int);
    size_t kept = 0;
    for (size_t i = 0; i < TD_ITEM_COUNT(&guard->watches, int); i++) {
        const td_transfer *user = guard->transfers;
        while (user && user->watch != watches[i])
            user = user->next;
        if (user)
            watches[kept++] = watches[i];
        else
            inotify_rm_watch(guard->inotify, watches[i]);
    }
    td_buffer_truncate(&guard->watches, kept * sizeof *watches);
}

static void *run(void *argument)
{
    td_guard *guard = argument;
    for (bool ticking = false, stopping = false; !stopping;) {
        struct pollfd fds[] = {{guard->wake, POLLIN, 0}, {guard->inotify, POLLIN, 0}};
        bool tick = poll(fds, 2, ticking ? TICK_MS : -1) == 0;
        char events[4096];
        for (size_t i = 0; i < 2; i++)
            if (fds[i].revents && read(fds[i].fd, events, sizeof events) < 0)
                tick = true;

        pthread_mutex_lock(&guard->lock);
        check_all(guard);
        if (tick && !guard->adding) {
            drop_idle_watches(guard);
            guard->ticking = guard->transfers != NULL;
        }
        ticking = guard->ticking;
        stopping = guard->stopping;
        pthread_mutex_unlock(&guard->lock);
    }
    return NULL;
}

static void note_watch(td_guard *guard, int watch)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&guard->watches, int); i++)
        if (TD_ITEMS(&guard->watches, int)[i] == watch)
            return;
    if (watch >= 0)
        td_buffer_append(&guard->watches, &watch, sizeof watch);
}

void td_guard_add(td_guard *guard, td_transfer *transfer)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", transfer->fd);
    pthread_mutex_lock(&guard->lock);
    guard->adding++;
    pthread_mutex_unlock(&guard->lock);
    transfer->watch = inotify_add_watch(guard->inotify, path, IN_MODIFY);

    pthread_mutex_lock(&guard->lock);
    guard->adding--;
    note_watch(guard, transfer->watch);
    transfer->link = &guard->transfers;
    transfer->next = guard->transfers;
    if (transfer->next)
        transfer->next->link = &transfer->next;
    guard->transfers = transfer;
    if (!guard->ticking)
        eventfd_write(guard->wake, 1);
    guard->ticking = true;
    pthread_mutex_unlock(&guard->lock);
    check(transfer); /* for a write since the file was opened */
}

void td_guard_remove(td_guard *guard, td_transfer *transfer)
{
    if (!transfer->file)
        return;
    pthread_mutex_lock(&guard->lock);
    while (guard->checking == transfer)
        pthread_cond_wait(&guard->checked, &guard->lock);
    *transfer->link = transfer->next;
    if (transfer->next)
        transfer->next->link = transfer->link;
    pthread_mutex_unlock(&guard->lock);
    transfer->file = NULL;
}

static void release(td_guard *guard)
{
    if (guard->wake >= 0)
        close(guard->wake);
    if (guard->inotify >= 0)
        close(guard->inotify);
    td_buffer_free(&guard->watches);
    free(guard);
}

td_status td_guard_new(td_guard **guard, td_error *err)
{
    td_guard *made = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    *made = (td_guard){.lock = PTHREAD_MUTEX_INITIALIZER,
                       .checked = PTHREAD_COND_INITIALIZER,
                       .inotify = inotify_init1(IN_CLOEXEC | IN_NONBLOCK)};
    made->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int errnum = made->wake < 0 ? errno : pthread_create(&made->thread, NULL, run, made);
    if (errnum) {
        release(made);
        return td_fail_errno(err, errnum, "cannot start the thread that guards transfers");
    }
    *guard = made;
    return TD_OK;
}

void td_guard_free(td_guard *guard)
{
    if (!guard)
        return;
    pthread_mutex_lock(&guard->lock);
    guard->stopping = true;
    pthread_mutex_unlock(&guard->lock);
    eventfd_write(guard->wake, 1);
    pthread_join(guard->thread, NULL);
    release(guard);
}
