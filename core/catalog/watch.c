#include "core/catalog/watch.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/util.h"
#include "core/model/names.h"

/* While a burst of changes passes, events are read this often, so that no queue overflows. */
enum { READ_EVERY_MS = 20 };
enum { MAX_CHANGES = 1024 };

struct td_watch {
    int stop, changed;      /* eventfds */
    int directories, files; /* inotify; poll ignores -1 */
    bool warned;

    pthread_mutex_t lock;
    td_changes changes;
    atomic_uint_fast64_t entry_events; /* counts the events other than writes to a file */
    void *left_open;       /* "watch/name" of each file whose last write has had no close */
    uint32_t moved_cookie; /* of the last such file that was renamed */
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
    td_watch *made = *watch = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    *made = (td_watch){.stop = eventfd(0, EFD_CLOEXEC),
                       .changed = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                       .directories = -1,
                       .files = -1,
                       .lock = PTHREAD_MUTEX_INITIALIZER};
    if (made->stop < 0 || made->changed < 0)
        return td_fail_errno(err, errno, "cannot watch directories");
    if (!use_inotify)
        return TD_OK;
    made->directories = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    made->files = td_versions_watch(made->changed);
    if (made->directories < 0 || made->files < 0)
        warn_once(made, "max_user_instances");
    return TD_OK;
}

void td_watch_free(td_watch *watch)
{
    if (!watch)
        return;
    td_versions_close();
    int fds[] = {watch->directories, watch->changed, watch->stop};
    for (size_t i = 0; i < TD_COUNT(fds); i++)
        if (fds[i] >= 0)
            close(fds[i]);
    tdestroy(watch->left_open, free);
    td_buffer_free(&watch->changes.list);
    free(watch);
}

int td_watch_directory(td_watch *watch, const char *path)
{
    if (!watch || watch->directories < 0)
        return -1;
    const uint32_t events = IN_CREATE | IN_DELETE | IN_MOVE | IN_MODIFY | IN_CLOSE_WRITE |
                            IN_ATTRIB | IN_DELETE_SELF | IN_MOVE_SELF | IN_ONLYDIR | IN_EXCL_UNLINK;
    int number = inotify_add_watch(watch->directories, path, events);
    if (number < 0 && (errno == ENOSPC || errno == ENOMEM))
        warn_once(watch, "max_user_watches");
    return number;
}

/* ---- Events ---- */

typedef char file_key[NAME_MAX + 16];

static int key_order(const void *a, const void *b)
{
    return strcmp(a, b);
}

/* Records which files have had a write and no close. A new file is written to before any scan can
 * give it a watch of its own. */
static void note_writer(td_watch *watch, const struct inotify_event *event)
{
    file_key key;
    snprintf(key, sizeof key, "%d/%s", event->wd, event->name);
    char **node = tfind(key, &watch->left_open, key_order), *known = node ? *node : NULL;
    if (known && event->mask & IN_MOVED_FROM)
        watch->moved_cookie = event->cookie;

    if (event->mask & IN_MODIFY ||
        (event->mask & IN_MOVED_TO && event->cookie == watch->moved_cookie)) {
        char *copy = known ? NULL : strdup(key);
        if (copy && !tsearch(copy, &watch->left_open, key_order))
            free(copy);
    } else if (known && event->mask & (IN_CLOSE_WRITE | IN_DELETE | IN_MOVE)) {
        tdelete(key, &watch->left_open, key_order);
        free(known);
    }
}

/* Ignores hidden files, and the logs and pictures that a training run writes all the time. */
static bool matters(const struct inotify_event *event)
{
    if (!event->len || strcmp(event->name, TD_DCP_METADATA) == 0)
        return true;
    return event->name[0] != '.' && (event->mask & IN_ISDIR || !td_is_never_a_model(event->name) ||
                                     td_matches_any(event->name, "*.py *" TD_ARIA2_EXTENSION));
}

static void note_change(td_watch *watch, const struct inotify_event *event)
{
    bool is_write =
        event->len && !(event->mask & ~(uint32_t)(IN_MODIFY | IN_CLOSE_WRITE | IN_ATTRIB));
    watch->entry_events += !is_write;
    td_changes *changes = &watch->changes;
    td_change change = {.watch = event->wd};
    snprintf(change.file, sizeof change.file, "%s", is_write ? event->name : "");
    size_t count = TD_ITEM_COUNT(&changes->list, td_change);
    for (size_t i = 0; i < count; i++) {
        const td_change *known = &TD_ITEMS(&changes->list, td_change)[i];
        if (known->watch == change.watch && (!known->file[0] || !strcmp(known->file, change.file)))
            return;
    }
    if (count < MAX_CHANGES)
        td_buffer_append(&changes->list, &change, sizeof change);
    changes->is_everything |=
        count == MAX_CHANGES || changes->list.failed || event->mask & IN_Q_OVERFLOW;
}

/* Reads the directories' waiting events, and signals `changed` if any of them matters. */
static void read_events(td_watch *watch)
{
    _Alignas(struct inotify_event) char events[16384];
    bool changed = false;
    pthread_mutex_lock(&watch->lock);
    /* Bounded, because a busy writer makes events as fast as they are read. */
    for (int reads = 0; reads < 256; reads++) {
        ssize_t length = read(watch->directories, events, sizeof events);
        if (length <= 0)
            break;
        for (const char *at = events; at < events + length;) {
            const struct inotify_event *event = (const void *)at;
            if (matters(event)) {
                note_change(watch, event);
                changed = true;
            }
            if (event->len)
                note_writer(watch, event);
            if (event->mask & IN_Q_OVERFLOW) { /* any close may be among the lost events */
                tdestroy(watch->left_open, free);
                watch->left_open = NULL;
            }
            at += sizeof *event + event->len;
        }
    }
    pthread_mutex_unlock(&watch->lock);
    if (changed)
        td_watch_wake(watch);
}

bool td_watch_saw_writer(void *context, const char *path)
{
    td_watch *watch = context;
    if (!watch || watch->directories < 0)
        return false;
    read_events(watch);
    pthread_mutex_lock(&watch->lock);
    bool has_any = watch->left_open;
    pthread_mutex_unlock(&watch->lock);
    char real[PATH_MAX];
    if (!has_any || !realpath(path, real))
        return false;

    char *slash = strrchr(real, '/');
    *slash = '\0';
    file_key key;
    snprintf(key, sizeof key, "%d/%s", td_watch_directory(watch, slash > real ? real : "/"),
             slash + 1);
    pthread_mutex_lock(&watch->lock);
    bool is_left_open = tfind(key, &watch->left_open, key_order);
    pthread_mutex_unlock(&watch->lock);
    return is_left_open;
}

td_changes td_watch_take_changes(td_watch *watch)
{
    if (watch->directories >= 0)
        read_events(watch);
    pthread_mutex_lock(&watch->lock);
    td_changes changes = watch->changes;
    watch->changes = (td_changes){0};
    pthread_mutex_unlock(&watch->lock);
    return changes;
}

bool td_watch_count_events(uint64_t *count, td_watch *watch)
{
    if (!watch || watch->directories < 0 || watch->files < 0)
        return false;
    read_events(watch);
    *count = watch->entry_events + td_versions_read_events();
    return true;
}

/* Reads all events, and says whether any since the last call has mattered. */
static bool has_changed(td_watch *watch)
{
    td_versions_read_events();
    if (watch->directories >= 0)
        read_events(watch);
    return eventfd_read(watch->changed, &(eventfd_t){0}) == 0;
}

td_watch_event td_watch_wait(td_watch *watch, int timeout_ms)
{
    uint64_t deadline = td_now_ms() + (uint64_t)timeout_ms;
    for (;;) {
        struct pollfd fds[] = {{watch->stop, POLLIN, 0},
                               {watch->changed, POLLIN, 0},
                               {watch->directories, POLLIN, 0},
                               {watch->files, POLLIN, 0}};
        poll(fds, TD_COUNT(fds), timeout_ms);
        if (fds[0].revents)
            return TD_WATCH_STOP;
        if (has_changed(watch))
            return TD_WATCH_CHANGE;
        uint64_t now = td_now_ms();
        if (now >= deadline)
            return TD_WATCH_TIMEOUT;
        timeout_ms = (int)(deadline - now);
    }
}

bool td_watch_settle(td_watch *watch, int ms)
{
    struct pollfd stop = {watch->stop, POLLIN, 0};
    for (; ms > 0; ms -= READ_EVERY_MS) {
        if (poll(&stop, 1, ms < READ_EVERY_MS ? ms : READ_EVERY_MS) > 0)
            return false;
        has_changed(watch);
    }
    return true;
}

void td_watch_wake(td_watch *watch)
{
    eventfd_write(watch->changed, 1);
}

void td_watch_stop(td_watch *watch)
{
    eventfd_write(watch->stop, 1);
}
