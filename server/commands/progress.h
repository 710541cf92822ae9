/* A progress bar on standard error, shown only on a terminal and only once work takes a while. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct td_progress {
    uint64_t total, began_ms, drawn_ms;
    bool enabled, visible;
} td_progress;

td_progress td_progress_begin(uint64_t total_bytes);
/* Cheap enough to call for every chunk. */
void td_progress_update(td_progress *progress, uint64_t done_bytes);
/* Erases the bar: at the end, and before printing anything else. */
void td_progress_clear(td_progress *progress);
