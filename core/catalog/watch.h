/* Learns from inotify that some served directory changed. Which one does not matter: a rescan finds
 * out from the files' stamps. */
#pragma once

#include <stdbool.h>

#include "core/base/error.h"

typedef struct td_watch td_watch;

/* Without `use_inotify`, or when the kernel has none to spare, it only keeps time. */
td_status td_watch_new(td_watch **watch, bool use_inotify, td_error *err);
void td_watch_free(td_watch *watch);

/* Does nothing given NULL. Called by one scan at a time. */
void td_watch_directory(td_watch *watch, const char *path);

typedef enum td_watch_event { TD_WATCH_TIMEOUT, TD_WATCH_CHANGE, TD_WATCH_STOP } td_watch_event;

/* A negative timeout waits for good. */
td_watch_event td_watch_wait(td_watch *watch, int timeout_ms);
/* Waits out the whole time, and forgets the changes seen meanwhile. False if stopped. */
bool td_watch_settle(td_watch *watch, int ms);
/* Ends every wait, now and later. Any thread may call it. */
void td_watch_stop(td_watch *watch);
