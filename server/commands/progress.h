/* A progress bar on standard error, shown only on a terminal and only once work takes a while. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "core/base/error.h"

typedef struct td_progress {
    uint64_t total, began_ms, drawn_ms;
    bool enabled, visible;
    uint64_t added; /* by td_progress_add */
} td_progress;

td_progress td_progress_begin(uint64_t total_bytes);
/* Cheap enough to call for every chunk. */
void td_progress_update(td_progress *progress, uint64_t done_bytes);
/* These two are for work on several threads. The first is a td_work's `progress`, given a
 * td_progress. The second logs a line in the bar's place. */
void td_progress_add(void *progress, uint64_t bytes);
TD_PRINTF(2, 3) void td_progress_log(td_progress *progress, const char *format, ...);
/* Erases the bar: at the end, and before printing anything else. */
void td_progress_clear(td_progress *progress);
