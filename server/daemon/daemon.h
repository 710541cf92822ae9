/* The parts of a running daemon, and how its settings get into them. */
#pragma once

#include "server/daemon/setup.h"
#include "server/http/request.h"

typedef struct td_daemon {
    td_service service;
    td_address address;
    char url[TD_URL_BYTES];
    const char *extra_root; /* served besides what the config names, or NULL */
    td_setup *setup;
    pthread_t reloader;
    bool has_reloader;
} td_daemon;

/* Reads the files that the config names, and applies them if all are valid. */
td_status td_daemon_apply(td_daemon *daemon, const td_config *config, td_error *err);

/* The thread that says when the first scan is done, and then reloads on each SIGHUP, which must be
 * blocked. It is not the main one, so that SIGTERM never waits for a scan. */
td_status td_reloader_start(td_daemon *daemon, td_error *err);
/* The service must be draining. */
void td_reloader_stop(td_daemon *daemon);
