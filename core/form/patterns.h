/* The keys of PEFT's rank_pattern and alpha_pattern: Python regexes, of which the first that
 * matches a module's path as `(.*\.)?(KEY)$` counts. They come from a file, so only a subset is
 * accepted, and matching never backtracks. */
#pragma once

#include <jansson.h>

#include "core/base/arena.h"
#include "core/base/text.h"

/* Zeroed means none. */
typedef struct td_patterns {
    /* Trainers may write a key for every module. Those are plain text, and are sorted. */
    struct td_pattern *plain, *others;
    size_t plain_count, other_count;
} td_patterns;

/* From a map, or from a list of keys that are their own values. It borrows the JSON. A pattern that
 * is not accepted is TD_CANNOT_MERGE. */
td_status td_patterns_read(td_patterns *patterns, const json_t *json, td_arena *arena,
                           td_error *err);
/* *value is NULL if no key matches. */
td_status td_patterns_find(const json_t **value, const td_patterns *patterns, td_text path,
                           td_error *err);
