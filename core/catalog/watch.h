/* Learns from inotify which served directories have changed, and which files a writer has open. */
#pragma once

#include <limits.h>

#include "core/base/buffer.h"
#include "core/base/versions.h"

typedef struct td_watch td_watch;

/* Without `use_inotify`, or when the kernel has no instance to spare, waits end only by timeout,
 * wake or stop. Free it even after a failure. */
td_status td_watch_new(td_watch **watch, bool use_inotify, td_error *err);
void td_watch_free(td_watch *watch);

/* These two accept NULL, and are called by one scan at a time. Returns the number under which the
 * directory's changes are reported, or -1 if it cannot be watched. */
int td_watch_directory(td_watch *watch, const char *path);
td_saw_writer_fn td_watch_saw_writer;

typedef struct td_change {
    int watch;
    char
        file[NAME_MAX + 1]; /* the one that was written to; "" if the directory's entries changed */
} td_change;

typedef struct td_changes {
    td_buffer list;     /* td_change */
    bool is_everything; /* events were lost, or there were too many */
} td_changes;

/* The changes since the last call. The caller frees the list. */
td_changes td_watch_take_changes(td_watch *watch);

/* Gives a count that stays the same while no served file or directory changes, other than by a
 * write to a file that is part of no model. False without inotify. Any thread may call it. */
bool td_watch_count_events(uint64_t *count, td_watch *watch);

typedef enum td_watch_event { TD_WATCH_TIMEOUT, TD_WATCH_CHANGE, TD_WATCH_STOP } td_watch_event;

td_watch_event td_watch_wait(td_watch *watch, int timeout_ms);
/* Waits out the whole time, and is not woken by changes. False if stopped. */
bool td_watch_settle(td_watch *watch, int ms);
/* Ends a wait as a change does. */
void td_watch_wake(td_watch *watch);
/* Ends every wait, now and later. Any thread may call it. */
void td_watch_stop(td_watch *watch);
