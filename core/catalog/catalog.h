/* The live catalog: the current snapshot, and a thread that keeps it current. */
#pragma once

#include "core/catalog/roots.h"
#include "core/catalog/snapshot.h"

typedef struct td_catalog td_catalog;

typedef struct td_catalog_options {
    const td_roots *roots; /* must last as long as the catalog has them */
    bool portable_revisions;
    bool use_inotify;
    unsigned rescan_seconds; /* 0: no periodic rescan */
} td_catalog_options;

/* Returns at once; the first scan runs on the catalog's thread. */
td_status td_catalog_new(td_catalog **catalog, const td_catalog_options *options, td_error *err);
/* Cancels the running scan, wakes all who wait, and starts no more. The last snapshot can still be
 * had. */
void td_catalog_stop(td_catalog *catalog);
void td_catalog_free(td_catalog *catalog);

/* A new reference. Waits up to wait_ms for the first scan, then fails with TD_NOT_READY. */
td_status td_catalog_snapshot(td_snapshot **snapshot, td_catalog *catalog, unsigned wait_ms,
                              td_error *err);
/* Returns once a full scan that began after this call has ended. Callers at one time share a scan.
 */
td_status td_catalog_rescan(td_catalog *catalog, td_error *err);
/* Reads again only the directories for which events have arrived. */
td_status td_catalog_update(td_catalog *catalog, td_error *err);
/* For the scans to come. Once it returns, the old roots may be freed. */
void td_catalog_set_roots(td_catalog *catalog, const td_roots *roots);

typedef struct td_catalog_usage {
    uint64_t scans, failed_scans, last_scan_ms;
} td_catalog_usage;

td_catalog_usage td_catalog_usage_of(const td_catalog *catalog);
