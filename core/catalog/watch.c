#include "core/catalog/watch.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/catalog/names.h"

struct td_watch {
    int stop, inotify; /* poll ignores an inotify of -1 */
    bool warned;
};

static void warn_once(td_watch *watch, const char *limit)
{
    if (!watch->warned)
        td_log("out of inotify resources, so some changes show only at the periodic rescan; raise "
               "the sysctl fs.inotify.%s",
               limit);
    watch->warned = true;
}

td_status td_watch_new(td_watch **watch, bool use_inotify, td_error *err)
{
    int stop = eventfd(0, EFD_CLOEXEC);
    if (stop < 0)
        return td_fail_errno(err, errno, "cannot watch directories");
    *watch = malloc(sizeof **watch);
    if (!*watch) {
        close(stop);
        return td_fail_memory(err);
    }
    **watch = (td_watch){stop, use_inotify ? inotify_init1(IN_CLOEXEC | IN_NONBLOCK) : -1, false};
    if (use_inotify && (*watch)->inotify < 0)
        warn_once(*watch, "max_user_instances");
    return TD_OK;
}

void td_watch_free(td_watch *watch)
{
    if (!watch)
        return;
    if (watch->inotify >= 0)
        close(watch->inotify);
    close(watch->stop);
    free(watch);
}

void td_watch_directory(td_watch *watch, const char *path)
{
    const uint32_t events = IN_CREATE | IN_DELETE | IN_MOVE | IN_MODIFY | IN_CLOSE_WRITE |
                            IN_ATTRIB | IN_DELETE_SELF | IN_MOVE_SELF | IN_ONLYDIR | IN_EXCL_UNLINK;
    if (watch && watch->inotify >= 0 && inotify_add_watch(watch->inotify, path, events) < 0 &&
        (errno == ENOSPC || errno == ENOMEM))
        warn_once(watch, "max_user_watches");
}

/* A training run writes logs and pictures beside its checkpoints all the time. */
static bool matters(const struct inotify_event *event)
{
    if (!event->len)
        return true;
    return event->name[0] != '.' && (event->mask & IN_ISDIR || !td_is_never_a_model(event->name) ||
                                     td_ends_with(event->name, TD_ARIA2_EXTENSION));
}

/* Takes the events that are waiting, and says whether any of them matters. */
static bool take_events(td_watch *watch)
{
    _Alignas(struct inotify_event) char events[16384];
    bool changed = false;
    /* Bounded, because a busy writer makes events as fast as they are read. */
    for (int reads = 0; reads < 256; reads++) {
        ssize_t length = read(watch->inotify, events, sizeof events);
        if (length <= 0)
            break;
        for (const char *at = events; at < events + length;) {
            const struct inotify_event *event = (const void *)at;
            changed |= matters(event);
            at += sizeof *event + event->len;
        }
    }
    return changed;
}

td_watch_event td_watch_wait(td_watch *watch, int timeout_ms)
{
    uint64_t deadline = td_now_ms() + (uint64_t)timeout_ms;
    for (;;) {
        struct pollfd fds[] = {{watch->stop, POLLIN, 0}, {watch->inotify, POLLIN, 0}};
        poll(fds, 2, timeout_ms);
        if (fds[0].revents)
            return TD_WATCH_STOP;
        if (fds[1].revents && take_events(watch))
            return TD_WATCH_CHANGE;
        uint64_t now = td_now_ms();
        if (timeout_ms >= 0 && now >= deadline)
            return TD_WATCH_TIMEOUT;
        if (timeout_ms >= 0)
            timeout_ms = (int)(deadline - now);
    }
}

bool td_watch_settle(td_watch *watch, int ms)
{
    struct pollfd stop = {watch->stop, POLLIN, 0};
    if (poll(&stop, 1, ms) > 0)
        return false;
    take_events(watch);
    return true;
}

void td_watch_stop(td_watch *watch)
{
    eventfd_write(watch->stop, 1);
}
