/* Monitors the files that are being sent by sendfile, which bypasses a view's own checks. When one
 * is written to, its socket is shut down and the response ends short. Without this a client could
 * get a mix of two files, and after a truncation libmicrohttpd would spin for good. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "core/base/file.h"

typedef struct td_sendfile_monitor td_sendfile_monitor;

/* Owned by the caller, as are the things that it points to. */
typedef struct td_transfer {
    const td_file *file; /* NULL while it is not monitored */
    int fd, socket;
    int watch;
    atomic_bool cut;
    LIST_ENTRY(td_transfer) link;
} td_transfer;

td_status td_sendfile_monitor_new(td_sendfile_monitor **monitor, td_error *err);
void td_sendfile_monitor_free(td_sendfile_monitor *monitor);

void td_sendfile_monitor_add(td_sendfile_monitor *monitor, td_transfer *transfer);
/* Must come before the file or the socket is closed. Does nothing if it is not monitored. */
void td_sendfile_monitor_remove(td_sendfile_monitor *monitor, td_transfer *transfer);
