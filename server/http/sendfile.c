#include "server/http/sendfile.h"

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

/* inotify wakes the monitor at the first write. The tick is for file systems where it sees nothing.
 */
enum { TICK_MS = 200 };

struct td_sendfile_monitor {
    pthread_t thread;
    int wake, inotify; /* inotify may be -1 */
    pthread_mutex_t lock;
    LIST_HEAD(, td_transfer) transfers;
    /* Files are touched without the lock, so that a hung mount holds up only its own transfers. */
    const td_transfer *checking;
    pthread_cond_t checked;
    unsigned adding;   /* transfers that may have a watch, and are not yet listed */
    td_buffer watches; /* int; kept until the next tick, since a file is often requested again */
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
static void check_all(td_sendfile_monitor *monitor)
{
    td_transfer *transfer;
    LIST_FOREACH (transfer, &monitor->transfers, link) {
        monitor->checking = transfer;
        pthread_mutex_unlock(&monitor->lock);
        check(transfer);
        pthread_mutex_lock(&monitor->lock);
        monitor->checking = NULL;
        pthread_cond_broadcast(&monitor->checked);
    }
}

static void drop_idle_watches(td_sendfile_monitor *monitor)
{
    int *watches = TD_ITEMS(&monitor->watches, int);
    size_t kept = 0;
    for (size_t i = 0; i < TD_ITEM_COUNT(&monitor->watches, int); i++) {
        const td_transfer *user = LIST_FIRST(&monitor->transfers);
        while (user && user->watch != watches[i])
            user = LIST_NEXT(user, link);
        if (user)
            watches[kept++] = watches[i];
        else
            inotify_rm_watch(monitor->inotify, watches[i]);
    }
    td_buffer_truncate(&monitor->watches, kept * sizeof *watches);
}

static void *run(void *argument)
{
    td_sendfile_monitor *monitor = argument;
    for (bool ticking = false, stopping = false; !stopping;) {
        struct pollfd fds[] = {{monitor->wake, POLLIN, 0}, {monitor->inotify, POLLIN, 0}};
        bool tick = poll(fds, 2, ticking ? TICK_MS : -1) == 0;
        char events[4096];
        for (size_t i = 0; i < 2; i++)
            if (fds[i].revents && read(fds[i].fd, events, sizeof events) < 0)
                tick = true;

        pthread_mutex_lock(&monitor->lock);
        check_all(monitor);
        if (tick && !monitor->adding) {
            drop_idle_watches(monitor);
            monitor->ticking = !LIST_EMPTY(&monitor->transfers);
        }
        ticking = monitor->ticking;
        stopping = monitor->stopping;
        pthread_mutex_unlock(&monitor->lock);
    }
    return NULL;
}

static void note_watch(td_sendfile_monitor *monitor, int watch)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&monitor->watches, int); i++)
        if (TD_ITEMS(&monitor->watches, int)[i] == watch)
            return;
    if (watch >= 0)
        td_buffer_append(&monitor->watches, &watch, sizeof watch);
}

void td_sendfile_monitor_add(td_sendfile_monitor *monitor, td_transfer *transfer)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", transfer->fd);
    pthread_mutex_lock(&monitor->lock);
    monitor->adding++;
    pthread_mutex_unlock(&monitor->lock);
    transfer->watch = inotify_add_watch(monitor->inotify, path, IN_MODIFY);

    pthread_mutex_lock(&monitor->lock);
    monitor->adding--;
    note_watch(monitor, transfer->watch);
    LIST_INSERT_HEAD(&monitor->transfers, transfer, link);
    if (!monitor->ticking)
        eventfd_write(monitor->wake, 1);
    monitor->ticking = true;
    pthread_mutex_unlock(&monitor->lock);
    check(transfer); /* for a write since the file was opened */
}

void td_sendfile_monitor_remove(td_sendfile_monitor *monitor, td_transfer *transfer)
{
    if (!transfer->file)
        return;
    pthread_mutex_lock(&monitor->lock);
    while (monitor->checking == transfer)
        pthread_cond_wait(&monitor->checked, &monitor->lock);
    LIST_REMOVE(transfer, link);
    pthread_mutex_unlock(&monitor->lock);
    transfer->file = NULL;
}

static void release(td_sendfile_monitor *monitor)
{
    if (monitor->wake >= 0)
        close(monitor->wake);
    if (monitor->inotify >= 0)
        close(monitor->inotify);
    td_buffer_free(&monitor->watches);
    free(monitor);
}

td_status td_sendfile_monitor_new(td_sendfile_monitor **monitor, td_error *err)
{
    td_sendfile_monitor *made = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    *made = (td_sendfile_monitor){.lock = PTHREAD_MUTEX_INITIALIZER,
                                  .checked = PTHREAD_COND_INITIALIZER,
                                  .inotify = inotify_init1(IN_CLOEXEC | IN_NONBLOCK)};
    made->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int errnum = made->wake < 0 ? errno : pthread_create(&made->thread, NULL, run, made);
    if (errnum) {
        release(made);
        return td_fail_errno(err, errnum, "cannot start the thread that guards transfers");
    }
    *monitor = made;
    return TD_OK;
}

void td_sendfile_monitor_free(td_sendfile_monitor *monitor)
{
    if (!monitor)
        return;
    pthread_mutex_lock(&monitor->lock);
    monitor->stopping = true;
    pthread_mutex_unlock(&monitor->lock);
    eventfd_write(monitor->wake, 1);
    pthread_join(monitor->thread, NULL);
    release(monitor);
}
