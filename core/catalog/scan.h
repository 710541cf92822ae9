/* A scan walks the served directories and makes a snapshot. It keeps the sections of the previous
 * snapshot that are unchanged, and hands each other directory to the first layout that claims it.
 *
 * A walk that meets many new files defers them. Threads then read those files, while a second walk
 * goes back to their directories and builds the models. */
#pragma once

#include "core/catalog/roots.h"
#include "core/catalog/snapshot.h"
#include "core/catalog/watch.h"

typedef struct td_scan_options {
    const td_roots *roots;
    bool portable_revisions;
    const td_snapshot *previous; /* with its stale sections marked; or NULL */
    td_watch *watch;             /* or NULL */
    const atomic_bool *cancel;   /* or NULL */
} td_scan_options;

/* Broken models are listed. A scan that fails, as when memory runs out, can be tried again. */
td_status td_scan_roots(td_snapshot **snapshot, const td_scan_options *options, td_error *err);
