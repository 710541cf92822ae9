/* Learns from inotify that something served has changed. What it was does not matter: a rescan
 * finds out from the files' stamps. */
#pragma once

#include "core/base/versions.h"

typedef struct td_watch td_watch;

/* Without `use_inotify`, or when the kernel has none to spare, it only keeps time. It is to be
 * freed even after a failure. */
td_status td_watch_new(td_watch **watch, bool use_inotify, td_error *err);
void td_watch_free(td_watch *watch);

/* These do nothing given NULL, and are called by one scan at a time. */
void td_watch_directory(td_watch *watch, const char *path);
td_saw_writer_fn td_watch_saw_writer;

typedef enum td_watch_event { TD_WATCH_TIMEOUT, TD_WATCH_CHANGE, TD_WATCH_STOP } td_watch_event;

/* A negative timeout waits for good. */
td_watch_event td_watch_wait(td_watch *watch, int timeout_ms);
/* Waits out the whole time, and forgets the changes seen meanwhile. False if stopped. */
bool td_watch_settle(td_watch *watch, int ms);
/* Counts as a change. */
void td_watch_wake(td_watch *watch);
/* Ends every wait, now and later. Any thread may call it. */
void td_watch_stop(td_watch *watch);
