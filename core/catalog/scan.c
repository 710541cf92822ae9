#include "core/catalog/scan.h"

#include <limits.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/catalog/place.h"

enum { FEW_FILES = 16 };

/* The last takes what the others leave. */
extern const td_layout td_layout_hub_cache, td_layout_ollama;
static const td_layout *const layouts[] = {&td_layout_hub_cache, &td_layout_ollama,
                                           &td_layout_plain};

static td_status visit_by_layout(td_scan *scan, td_place *place, td_error *err)
{
    size_t i = 0;
    while (i + 1 < TD_COUNT(layouts) && (place->root->only || !layouts[i]->claims(place)))
        i++;
    return layouts[i]->visit(scan, place, err);
}

static td_status scan_root(td_scan *scan, const td_root *root, td_error *err)
{
    char real[PATH_MAX];
    struct stat info = {0};
    bool found = realpath(root->directory, real) && stat(real, &info) == 0;
    scan->snapshot->is_unsettled |= !found;
    td_place place = {.folder = {.path = root->directory, .real = found ? real : root->directory},
                      .root = root,
                      .self = {root->alias, root->directory, td_stamp_of(&info)},
                      .prefix = root->prefix,
                      .alias = root->alias};
    return td_scan_enter(scan, &place, NULL, &(td_place){.prefix = ""}, root->alias, err);
}

static td_status walk(td_scan *scan, td_error *err)
{
    scan->snapshot = td_snapshot_new();
    if (!scan->snapshot)
        return td_fail_memory(err);
    scan->snapshot->portable_revisions = scan->options.portable_revisions;
    const td_buffer *served = &scan->options.roots->served;
    for (size_t i = 0; i < TD_ITEM_COUNT(served, td_root); i++)
        TD_TRY(scan_root(scan, &TD_ITEMS(served, td_root)[i], err));
    return TD_OK;
}

static td_status fill_snapshot(td_scan *scan, td_error *err)
{
    td_versions_begin_scan();
    TD_TRY(td_link_rule_init(&scan->links, scan->options.roots, err));
    TD_TRY(walk(scan, err));
    if (scan->readers.readings.length) {
        scan->first_pass = scan->snapshot;
        td_readers_start(&scan->readers);
        TD_TRY(walk(scan, err));
    }
    return td_snapshot_seal(scan->snapshot, err);
}

td_status td_scan_roots(td_snapshot **snapshot, const td_scan_options *options, td_error *err)
{
    /* The larger the tree, the more files it takes to pay for walking it twice. */
    size_t models = options->previous ? options->previous->model_count : 0;
    td_scan scan = {.options = *options,
                    .visit_by_layout = visit_by_layout,
                    .reads_left = FEW_FILES + models / 4};
    td_status status = fill_snapshot(&scan, err);
    td_readers_free(&scan.readers);
    td_snapshot_unref(scan.first_pass);
    td_link_rule_free(&scan.links);

    *snapshot = status == TD_OK ? scan.snapshot : NULL;
    if (status != TD_OK)
        td_snapshot_unref(scan.snapshot);
    return status;
}
