#include "core/catalog/scan.h"

#include <limits.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/catalog/settled.h"
#include "core/formats/import.h"
#include "core/formats/registry.h"

/* Directories that all link to each other have no loop on any one path, but a great many paths. */
enum { MAX_DEPTH = 64, MAX_LINKS_FOLLOWED = 3 };
enum { FEW_FILES = 16 };

/* The last takes what the others leave. */
extern const td_layout td_layout_hub_cache, td_layout_ollama;
static const td_layout *const layouts[] = {&td_layout_hub_cache, &td_layout_ollama,
                                           &td_layout_plain};

static td_status check_cancel(const td_scan *scan, td_error *err)
{
    if (scan->options.cancel && *scan->options.cancel)
        return td_fail(err, TD_NOT_READY, "tensord is shutting down");
    return TD_OK;
}

/* A new reference to the snapshot's table of the file, if reading it again would give the same. */
static td_table *reuse(const td_snapshot *snapshot, const td_file *file,
                       const td_importer *importer)
{
    const td_known_file *known = snapshot ? td_snapshot_known_file(snapshot, file->path) : NULL;
    if (!known || known->had_writer)
        return NULL;
    td_table *table = known->reading ? td_reading_table(known->reading) : known->table;
    bool holds = table && td_stamp_equal(&table->file.stamp, &file->stamp) &&
                 (!importer || importer == table->importer) && table->code != TD_IO_ERROR &&
                 table->code != TD_STALE_FILE;
    return holds ? td_table_ref(table) : NULL;
}

/* Leaves the file to the readers. Until then it counts as unreadable, and so goes by its name. */
static td_status put_off(td_known_file **known, td_scan *scan, const td_file *file, td_error *err)
{
    td_table *stand_in;
    TD_TRY(td_table_new(&stand_in, file, err));
    stand_in->importer = td_importer_by_name(file->name);
    stand_in->code = TD_NOT_READY;
    stand_in->message = "it has not been read";
    TD_TRY(td_snapshot_add_file(known, scan->snapshot, stand_in, err));
    return td_readers_add(&(*known)->reading, &scan->readers, &stand_in->file, err);
}

td_status td_scan_read(td_known_file **known, td_scan *scan, const td_file *file,
                       const td_importer *importer, td_error *err)
{
    *known = td_snapshot_known_file(scan->snapshot, file->path);
    if (*known)
        return TD_OK;
    TD_TRY(check_cancel(scan, err));

    td_table *table = reuse(scan->options.previous, file, importer);
    if (!table)
        table = reuse(scan->survey, file, importer);
    if (!table) {
        /* Indexes and manifests are never put off, because they say what else there is to read. */
        if (!scan->survey && !scan->reads_left && !importer)
            return put_off(known, scan, file, err);
        scan->reads_left -= scan->reads_left > 0;
        TD_TRY(td_table_read(&table, file, importer, err));
    }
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

td_status td_scan_track(td_scan *scan, td_draft *draft, td_error *err)
{
    TD_TRY(td_hold_if_written(draft, scan->options.watch, err));
    for (size_t i = 0; i < TD_ITEM_COUNT(&draft->members, td_member); i++) {
        const td_file *file = &TD_ITEMS(&draft->members, td_member)[i].file;
        if (!file->stamp.has_writer)
            continue;
        scan->snapshot->is_unsettled = true;
        td_known_file *known = td_snapshot_known_file(scan->snapshot, file->path);
        if (known)
            known->had_writer = true;
    }
    return TD_OK;
}

td_status td_scan_list(td_model **model, td_scan *scan, const td_place *place, td_draft *draft,
                       td_error *err)
{
    const td_snapshot *previous = scan->options.previous;
    td_model *old = previous ? td_snapshot_model(previous, td_text_of(draft->id)) : NULL;
    if (td_scan_track(scan, draft, err) != TD_OK ||
        td_hold_if_mixed(draft, old, &place->self, err) != TD_OK) {
        td_draft_free(draft);
        return err->code;
    }
    scan->snapshot->is_unsettled |= draft->fault.code == TD_MODEL_CHANGED;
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
    if (place.links_followed > MAX_LINKS_FOLLOWED)
        return td_scan_list_unusable(scan, parent, directory->file.name,
                                     "lies past the limit of 3 linked directories in a path; serve "
                                     "its target as a directory of its own",
                                     err);
    if (place.depth > MAX_DEPTH)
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
    scan->snapshot->is_unsettled |= !found;
    td_place place = {.folder = {.path = root->directory, .real = found ? real : root->directory},
                      .root = root,
                      .self = {root->alias, root->directory, td_stamp_of(&info)},
                      .prefix = root->prefix,
                      .alias = root->alias};
    return enter(scan, &place, NULL, &(td_place){.prefix = ""}, root->alias, err);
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
        scan->survey = scan->snapshot;
        td_readers_start(&scan->readers);
        TD_TRY(walk(scan, err));
    }
    return td_snapshot_seal(scan->snapshot, err);
}

td_status td_scan_roots(td_snapshot **snapshot, const td_scan_options *options, td_error *err)
{
    /* The larger the tree, the more files it takes to pay for walking it twice. */
    size_t models = options->previous ? options->previous->model_count : 0;
    td_scan scan = {.options = *options, .reads_left = FEW_FILES + models / 4};
    td_status status = fill_snapshot(&scan, err);
    td_readers_free(&scan.readers);
    td_snapshot_unref(scan.survey);
    td_link_rule_free(&scan.links);

    *snapshot = status == TD_OK ? scan.snapshot : NULL;
    if (status != TD_OK)
        td_snapshot_unref(scan.snapshot);
    return status;
}
