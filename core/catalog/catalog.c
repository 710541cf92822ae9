#include "core/catalog/catalog.h"

#include <pthread.h>
#include <stdlib.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/util.h"
#include "core/catalog/scan.h"

enum {
    SETTLE_MS = 250,      /* lets a burst of changes pass, and paces scans during a download */
    RETRY_MS = 1000,      /* after a scan that failed, or gave an unsettled snapshot */
    IDLE_SCAN_SHARE = 20, /* periodic scans of a slow tree take at most 1/20 of the time */
};

struct td_catalog {
    td_catalog_options options;
    td_watch *watch;
    pthread_t thread;
    atomic_bool stopping;

    pthread_mutex_t scanning;                   /* held for a whole scan */
    atomic_uint_fast64_t attempts, scans_begun; /* an attempt may find nothing to scan */
    uint64_t last_good_scan, last_full_scan;    /* the numbers of those attempts */
    uint64_t file_events; /* td_versions_read_events, before the last scan that succeeded */
    atomic_bool is_unsettled;
    atomic_uint_fast64_t scans_failed, last_scan_ms;

    pthread_mutex_t lock; /* guards `current`, which only the holder of `scanning` changes */
    pthread_cond_t ready;
    td_snapshot *current;
};

static void log_changes(const td_snapshot *now, const td_snapshot *before, uint64_t ms)
{
    bool changed = !before || before->model_count != now->model_count;
    for (size_t i = 0, at = 0; i < now->model_count; i++) {
        const td_model *model = now->models[i];
        int order = 1;
        while (before && at < before->model_count &&
               (order = strcmp(before->models[at]->id, model->id)) < 0)
            at++;
        if (order == 0 && before->models[at]->code == model->code)
            continue;
        changed = true;
        if (model->code == TD_MODEL_CHANGED)
            td_log("holding back %s: %s", model->id, model->message);
        else if (model->code != TD_OK)
            td_log_warning("cannot serve %s: %s", model->id, model->message);
    }
    if (changed)
        td_log("%zu model%s indexed in %ju ms, %zu broken", now->model_count,
               now->model_count == 1 ? "" : "s", (uintmax_t)ms, now->broken_count);
}

/* Returns whether any section is stale. The marks outlast a scan that fails. */
static bool mark_stale_sections(td_catalog *catalog, bool everything)
{
    if (!catalog->current)
        return true;
    td_changes changes = td_watch_take_changes(catalog->watch);
    changes.is_everything |= everything;
    const td_buffer *nodes = &catalog->current->sections;
    bool any = changes.is_everything;
    for (size_t i = 0; i < TD_ITEM_COUNT(nodes, td_section_node); i++)
        any |= td_section_apply_changes(TD_ITEMS(nodes, td_section_node)[i].section, &changes);
    td_buffer_free(&changes.list);
    return any;
}

static td_status scan_and_publish(td_catalog *catalog, bool everything, td_error *err)
{
    uint64_t number = ++catalog->attempts, file_events = td_versions_read_events();
    if (!mark_stale_sections(catalog, everything) && file_events == catalog->file_events)
        return TD_OK;
    catalog->scans_begun++;
    uint64_t start = td_now_ms();
    td_snapshot *fresh, *old = catalog->current;
    td_scan_options options = {.roots = catalog->options.roots,
                               .portable_revisions = catalog->options.portable_revisions,
                               .previous = old,
                               .watch = catalog->watch,
                               .cancel = &catalog->stopping};
    if (td_scan_roots(&fresh, &options, err) != TD_OK) {
        catalog->scans_failed++;
        return err->code;
    }
    catalog->last_scan_ms = td_now_ms() - start;
    log_changes(fresh, old, catalog->last_scan_ms);

    pthread_mutex_lock(&catalog->lock);
    catalog->current = fresh;
    pthread_cond_broadcast(&catalog->ready);
    pthread_mutex_unlock(&catalog->lock);
    td_snapshot_unref(old);
    catalog->file_events = file_events;
    catalog->last_good_scan = number;
    if (everything)
        catalog->last_full_scan = number;
    bool was_unsettled = atomic_exchange(&catalog->is_unsettled, fresh->is_unsettled);
    if (fresh->is_unsettled && !was_unsettled) /* the catalog's thread may be in a long wait */
        td_watch_wake(catalog->watch);
    return TD_OK;
}

/* A scan that began while the caller waited for the lock serves as its own. */
static td_status scan_or_share(td_catalog *catalog, bool everything, td_error *err)
{
    uint64_t too_early = catalog->attempts;
    pthread_mutex_lock(&catalog->scanning);
    uint64_t last = everything ? catalog->last_full_scan : catalog->last_good_scan;
    td_status status = last > too_early ? TD_OK : scan_and_publish(catalog, everything, err);
    pthread_mutex_unlock(&catalog->scanning);
    return status;
}

td_status td_catalog_rescan(td_catalog *catalog, td_error *err)
{
    return scan_or_share(catalog, true, err);
}

td_status td_catalog_update(td_catalog *catalog, td_error *err)
{
    return scan_or_share(catalog, false, err);
}

void td_catalog_set_roots(td_catalog *catalog, const td_roots *roots)
{
    pthread_mutex_lock(&catalog->scanning);
    catalog->options.roots = roots;
    mark_stale_sections(catalog, true);
    pthread_mutex_unlock(&catalog->scanning);
}

td_catalog_usage td_catalog_usage_of(const td_catalog *catalog)
{
    return (td_catalog_usage){catalog->scans_begun, catalog->scans_failed, catalog->last_scan_ms};
}

static void *keep_current(void *argument)
{
    td_catalog *catalog = argument;
    uint64_t period_ms = catalog->options.rescan_seconds * UINT64_C(1000), full_scan_at = 0;
    for (bool first = true;; first = false) {
        td_error err;
        uint64_t start = td_now_ms();
        bool is_full = start >= full_scan_at;
        td_status status = scan_or_share(catalog, is_full, &err);
        /* The first scan reads every header, and so says nothing of what a rescan costs. */
        uint64_t now = td_now_ms(), cost_ms = first ? 0 : now - start;
        if (status != TD_OK && !catalog->stopping)
            td_log_warning("the scan failed, and will be tried again: %s", err.message);

        uint64_t rest_ms = cost_ms * IDLE_SCAN_SHARE;
        if (is_full)
            full_scan_at = period_ms ? now + td_max(period_ms, rest_ms) : UINT64_MAX;
        uint64_t wait_ms = full_scan_at - td_min(full_scan_at, now);
        if (status != TD_OK || catalog->is_unsettled)
            wait_ms = td_min(wait_ms, td_max(RETRY_MS, rest_ms));
        td_watch_event event = td_watch_wait(catalog->watch, (int)td_min(wait_ms, INT32_MAX));
        int settle_ms = (int)td_min(td_max(SETTLE_MS, 2 * cost_ms), INT32_MAX);
        if (event == TD_WATCH_STOP ||
            (event == TD_WATCH_CHANGE && !td_watch_settle(catalog->watch, settle_ms)))
            return NULL;
    }
}

td_status td_catalog_new(td_catalog **catalog, const td_catalog_options *options, td_error *err)
{
    td_catalog *made = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    *made = (td_catalog){.options = *options,
                         .scanning = PTHREAD_MUTEX_INITIALIZER,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .ready = PTHREAD_COND_INITIALIZER};
    td_status status = td_watch_new(&made->watch, options->use_inotify, err);
    int errnum = status == TD_OK ? pthread_create(&made->thread, NULL, keep_current, made) : 0;
    if (errnum)
        status = td_fail_errno(err, errnum, "cannot start the catalog's thread");
    if (status != TD_OK) {
        td_watch_free(made->watch);
        free(made);
        return status;
    }
    *catalog = made;
    return TD_OK;
}

void td_catalog_stop(td_catalog *catalog)
{
    pthread_mutex_lock(&catalog->lock);
    catalog->stopping = true;
    pthread_cond_broadcast(&catalog->ready);
    pthread_mutex_unlock(&catalog->lock);
    td_watch_stop(catalog->watch);
}

void td_catalog_free(td_catalog *catalog)
{
    if (!catalog)
        return;
    td_catalog_stop(catalog);
    pthread_join(catalog->thread, NULL);
    td_watch_free(catalog->watch);
    td_snapshot_unref(catalog->current);
    free(catalog);
}

td_status td_catalog_snapshot(td_snapshot **snapshot, td_catalog *catalog, unsigned wait_ms,
                              td_error *err)
{
    pthread_mutex_lock(&catalog->lock);
    if (!catalog->current) {
        struct timespec deadline = td_deadline_in(wait_ms);
        while (!catalog->current && !catalog->stopping &&
               !pthread_cond_clockwait(&catalog->ready, &catalog->lock, CLOCK_MONOTONIC, &deadline))
            ;
    }
    *snapshot = catalog->current ? td_snapshot_ref(catalog->current) : NULL;
    pthread_mutex_unlock(&catalog->lock);
    if (!*snapshot)
        return td_fail(err, TD_NOT_READY, "the first scan is not done; wait for /readyz");
    return TD_OK;
}
