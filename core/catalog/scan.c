#include "core/catalog/scan.h"

#include <limits.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/catalog/place.h"
#include "core/catalog/repos.h"

enum { FEW_FILES = 16 };

/* The last layout handles every directory that the others do not claim. */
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

/* After a reload the roots are new, but the tables of the same directory can still be reused. */
static const td_section_node *find_old_root(const td_snapshot *old, const td_root *root)
{
    const td_section_node *found = NULL;
    for (size_t at = 0; old && at < TD_ITEM_COUNT(&old->sections, td_section_node); at++) {
        const td_section_node *node = &TD_ITEMS(&old->sections, td_section_node)[at];
        if (strcmp(node->section->self.path, root->directory) == 0 &&
            (!found || node->section->root == root))
            found = node;
        at += node->descendants;
    }
    return found;
}

static td_status scan_root(td_scan *scan, const td_root *root, const td_snapshot *old,
                           td_error *err)
{
    char real[PATH_MAX];
    struct stat info = {0};
    bool found = realpath(root->directory, real) && stat(real, &info) == 0;
    td_place place = {.folder = {.path = root->directory, .real = found ? real : root->directory},
                      .root = root,
                      .self = {root->alias, root->directory, td_stamp_of(&info)},
                      .prefix = root->prefix,
                      .alias = root->alias};
    td_status status = td_scan_section(scan, &place, find_old_root(old, root), err);
    td_folder_free(&place.folder);
    return status;
}

static td_status walk(td_scan *scan, const td_snapshot *old, td_error *err)
{
    scan->snapshot = td_snapshot_new();
    if (!scan->snapshot)
        return td_fail_memory(err);
    scan->snapshot->portable_revisions = scan->options.portable_revisions;
    const td_buffer *served = &scan->options.roots->served;
    for (size_t i = 0; i < TD_ITEM_COUNT(served, td_root); i++)
        TD_TRY(scan_root(scan, &TD_ITEMS(served, td_root)[i], old, err));
    return TD_OK;
}

static td_status fill_snapshot(td_scan *scan, td_snapshot **first_walk, td_error *err)
{
    td_versions_begin_scan();
    TD_TRY(td_link_rule_init(&scan->links, scan->options.roots, err));
    TD_TRY(walk(scan, scan->options.previous, err));
    if (scan->readers.readings.length) {
        *first_walk = scan->snapshot;
        scan->reads_left = SIZE_MAX;
        td_readers_start(&scan->readers);
        TD_TRY(walk(scan, *first_walk, err));
    }
    TD_TRY(td_snapshot_seal(scan->snapshot, err));
    return td_repos_index(scan->snapshot, err);
}

td_status td_scan_roots(td_snapshot **snapshot, const td_scan_options *options, td_error *err)
{
    td_scan scan = {
        .options = *options, .visit_by_layout = visit_by_layout, .reads_left = FEW_FILES};
    td_snapshot *first_walk = NULL;
    /* The larger the tree, the more files it takes to pay for walking it twice. */
    scan.reads_left += options->previous ? options->previous->model_count / 4 : 0;
    td_status status = fill_snapshot(&scan, &first_walk, err);
    td_readers_free(&scan.readers);
    td_snapshot_unref(first_walk);
    td_link_rule_free(&scan.links);

    *snapshot = status == TD_OK ? scan.snapshot : NULL;
    if (status != TD_OK)
        td_snapshot_unref(scan.snapshot);
    return status;
}
