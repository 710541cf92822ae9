#include "core/catalog/scan.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/registry.h"

/* Directories that all link to each other have no loop on any one path, but a great many paths. */
enum { MOST_DEPTH = 64, MOST_LINKS_FOLLOWED = 3 };

static const td_layout *const layouts[] = {&td_layout_hub_cache, &td_layout_ollama,
                                           &td_layout_plain};

static td_status check_cancel(const td_scan *scan, td_error *err)
{
    if (scan->options.cancel && *scan->options.cancel)
        return td_fail(err, TD_NOT_READY, "tensord is shutting down");
    return TD_OK;
}

td_status td_scan_read(td_known_file **known, td_scan *scan, const td_file *file,
                       const td_importer *importer, td_error *err)
{
    *known = td_snapshot_known_file(scan->snapshot, file->path);
    if (*known)
        return TD_OK;
    TD_TRY(check_cancel(scan, err));

    const td_snapshot *previous = scan->options.previous;
    const td_known_file *old = previous ? td_snapshot_known_file(previous, file->path) : NULL;
    td_table *table;
    if (old && td_stamp_equal(&old->table->file.stamp, &file->stamp) &&
        (!importer || importer == old->table->importer) && old->table->code != TD_IO_ERROR &&
        old->table->code != TD_STALE_FILE)
        table = td_table_ref(old->table);
    else
        TD_TRY(td_table_read(&table, file, importer, err));
    return td_snapshot_add_file(known, scan->snapshot, table, err);
}

td_status td_scan_add_weights(td_scan *scan, td_draft *draft, td_folder *folder, const char *path,
                              td_error *err)
{
    td_entry entry;
    TD_TRY(td_folder_find_file(&entry, folder, path, err));
    if (entry.type != TD_ENTRY_FILE) {
        const td_importer *expected = td_importer_by_name(path);
        if (!draft->format && expected)
            draft->format = expected->format;
        td_draft_fail(draft, TD_INVALID_MODEL, "%.400s %s", entry.file.name, entry.problem);
        return TD_OK;
    }
    td_known_file *known;
    TD_TRY(td_scan_read(&known, scan, &entry.file, NULL, err));
    known->claimed_by = folder->root;
    /* The table's stamp, in case the file changed since this scan first came upon it. */
    entry.file.stamp = known->table->file.stamp;
    td_draft_add_weights(draft, &entry.file, known->table);
    return TD_OK;
}

void td_scan_alias(td_scan *scan, const td_place *place, td_model *model, const char *alias)
{
    td_snapshot_add_alias(scan->snapshot, model, td_text_of(""), alias);
    if (place->store_length && place->store_length < strlen(alias))
        td_snapshot_add_alias(scan->snapshot, model, td_text_of(place->root->prefix),
                              alias + place->store_length);
}

td_status td_scan_list(td_model **model, td_scan *scan, const td_place *place, td_draft *draft,
                       td_error *err)
{
    const td_snapshot *previous = scan->options.previous;
    td_model *old = previous ? td_snapshot_model(previous, td_text_of(draft->id)) : NULL;
    TD_TRY(td_draft_finish(model, draft, old, scan->options.portable_revisions, err));
    if ((*model)->code == TD_OK && !(*model)->tensor_count) {
        td_model_unref(*model);
        *model = NULL;
        return TD_OK;
    }
    TD_TRY(td_snapshot_add_model(scan->snapshot, *model, err));
    if (place->store_length)
        td_scan_alias(scan, place, *model, (*model)->id);
    return TD_OK;
}

td_status td_scan_list_unusable(td_scan *scan, const td_place *place, const char *name,
                                const char *problem, td_error *err)
{
    td_draft draft;
    td_draft_init(&draft, place->prefix, name);
    td_draft_fail(&draft, TD_INVALID_MODEL, "%s %s", name, problem);
    td_model *model;
    return td_scan_list(&model, scan, place, &draft, err);
}

static td_status visit_by_layout(td_scan *scan, td_place *place, td_error *err)
{
    size_t i = 0;
    while (i + 1 < TD_COUNT(layouts) && (place->root->only || !layouts[i]->claims(place)))
        i++;
    return layouts[i]->visit(scan, place, err);
}

/* Reads and visits the place, and frees it. If it is unreadable, lists it as `name` in `lister`. */
static td_status enter(td_scan *scan, td_place *place, td_visit_fn *visit, const td_place *lister,
                       const char *name, td_error *err)
{
    place->folder.links = &scan->links;
    place->folder.root = place->root;
    place->folder.watch = scan->options.watch;
    td_status status = td_arena_check(&place->folder.arena, err);
    if (status == TD_OK)
        status = td_folder_read(&place->folder, err);
    if (status == TD_OK) {
        status = (visit ? visit : visit_by_layout)(scan, place, err);
    } else if (status == TD_IO_ERROR) {
        const char *problem =
            td_arena_printf(&place->folder.arena,
                            "was skipped: %s; check the path and its permissions", err->message);
        status =
            problem ? td_scan_list_unusable(scan, lister, name, problem, err) : td_fail_memory(err);
    }
    td_folder_free(&place->folder);
    return status;
}

td_status td_scan_descend(td_scan *scan, td_place *parent, const td_entry *directory,
                          const char *name, td_visit_fn *visit, td_error *err)
{
    TD_TRY(check_cancel(scan, err));
    td_place place = {.folder = {.path = directory->file.path, .real = directory->real},
                      .parent = parent,
                      .root = parent->root,
                      .self = directory->file,
                      .depth = parent->depth + 1,
                      .links_followed = parent->links_followed + directory->is_link,
                      .prefix = parent->prefix,
                      .alias = parent->alias,
                      .store_length = parent->store_length};
    for (const td_place *above = parent; above; above = above->parent)
        if (above->self.stamp.inode == place.self.stamp.inode &&
            above->self.stamp.device == place.self.stamp.device)
            return TD_OK;
    if (place.links_followed > MOST_LINKS_FOLLOWED)
        return td_scan_list_unusable(scan, parent, directory->file.name,
                                     "lies past the limit of 3 linked directories in a path; serve "
                                     "its target as a directory of its own",
                                     err);
    if (place.depth > MOST_DEPTH)
        return td_scan_list_unusable(scan, parent, directory->file.name,
                                     "lies past the limit of 64 nested directories; move it up",
                                     err);
    if (name[0]) {
        place.alias = td_arena_printf(&place.folder.arena, "%s%s", parent->prefix, name);
        place.prefix = td_arena_printf(&place.folder.arena, "%s%s/", parent->prefix, name);
    }
    return enter(scan, &place, visit, parent, directory->file.name, err);
}

static td_status scan_root(td_scan *scan, const td_root *root, td_error *err)
{
    char real[PATH_MAX];
    struct stat info = {0};
    bool found = realpath(root->directory, real) && stat(real, &info) == 0;
    scan->snapshot->lacks_root |= !found;
    td_place place = {.folder = {.path = root->directory, .real = found ? real : root->directory},
                      .root = root,
                      .self = {root->alias, root->directory, td_stamp_of(&info)},
                      .prefix = root->prefix,
                      .alias = root->alias};
    return enter(scan, &place, NULL, &(td_place){.prefix = ""}, root->alias, err);
}

td_status td_scan_roots(td_snapshot **snapshot, const td_scan_options *options, td_error *err)
{
    td_scan scan = {.options = *options, .snapshot = td_snapshot_new()};
    *snapshot = NULL;
    if (!scan.snapshot)
        return td_fail_memory(err);
    scan.snapshot->portable_revisions = options->portable_revisions;
    td_status status = td_link_rule_init(&scan.links, options->roots, err);
    const td_buffer *served = &options->roots->served;
    for (size_t i = 0; status == TD_OK && i < TD_ITEM_COUNT(served, td_root); i++)
        status = scan_root(&scan, &TD_ITEMS(served, td_root)[i], err);
    if (status == TD_OK)
        status = td_snapshot_seal(scan.snapshot, err);
    td_link_rule_free(&scan.links);

    if (status == TD_OK)
        *snapshot = scan.snapshot;
    else
        td_snapshot_unref(scan.snapshot);
    return status;
}
