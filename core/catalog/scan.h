/* A scan walks the served directories and makes a snapshot. Each directory is handed to the first
 * layout that claims it.
 *
 * A walk that meets many new files stops reading them, and so becomes a survey of what there is to
 * read. Threads then read those files while a second walk makes the snapshot, just as one alone
 * would have. */
#pragma once

#include "core/catalog/roots.h"
#include "core/catalog/snapshot.h"
#include "core/catalog/watch.h"

typedef struct td_scan_options {
    const td_roots *roots;
    bool portable_revisions;
    const td_snapshot *previous; /* whose unchanged files are not read again; or NULL */
    td_watch *watch;             /* or NULL */
    const atomic_bool *cancel;   /* or NULL */
} td_scan_options;

/* Broken models are listed. Only a shortage or a cancellation fails the scan. */
td_status td_scan_roots(td_snapshot **snapshot, const td_scan_options *options, td_error *err);
