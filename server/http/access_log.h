/* A line for each request. Whatever the client wrote is escaped, and no credential is written. */
#pragma once

#include <pthread.h>

#include "server/http/counters.h"

typedef struct td_access_log {
    const char *path; /* NULL for no log; "-" for standard output */
    bool is_json;
    int fd;
    pthread_mutex_t lock; /* or a pipe would mix long lines */
    bool failing, in_mid_line;
} td_access_log;

td_status td_access_log_open(td_access_log *log, const char *path, bool is_json, td_error *err);
/* For after the file was moved away. On failure, lines go on to the old one. */
td_status td_access_log_reopen(td_access_log *log, td_error *err);
void td_access_log_close(td_access_log *log);

void td_access_log_write(td_access_log *log, const td_request_record *record);
