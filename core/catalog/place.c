#include "core/catalog/place.h"

#include <limits.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/catalog/hold_back.h"
#include "core/formats/import.h"
#include "core/formats/registry.h"
#include "core/model/names.h"

/* Directories that all link to each other have no loop on any one path, but a great many paths. */
enum { MAX_DEPTH = 64, MAX_LINKS_FOLLOWED = 3 };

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
static td_status defer(td_known_file **known, td_scan *scan, const td_file *file, td_error *err)
{
    td_table *placeholder;
    TD_TRY(td_table_new(&placeholder, file, err));
    placeholder->importer = td_importer_by_name(file->name);
    placeholder->code = TD_NOT_READY;
    placeholder->message = "it has not been read";
    TD_TRY(td_snapshot_add_file(known, scan->snapshot, placeholder, err));
    return td_readers_add(&(*known)->reading, &scan->readers, &placeholder->file, err);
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
        table = reuse(scan->first_pass, file, importer);
    if (!table) {
        /* Indexes and manifests are never put off, because they say what else there is to read. */
        if (!scan->first_pass && !scan->reads_left && !importer)
            return defer(known, scan, file, err);
        scan->reads_left -= scan->reads_left > 0;
        TD_TRY(td_table_read(&table, file, importer, err));
    }
    return td_snapshot_add_file(known, scan->snapshot, table, err);
}

td_status td_scan_add_weights(td_scan *scan, td_model_builder *builder, td_folder *folder,
                              const char *path, td_error *err)
{
    td_entry entry;
    TD_TRY(td_folder_find_file(&entry, folder, path, err));
    if (entry.type != TD_ENTRY_FILE) {
        const td_importer *expected = td_importer_by_name(path);
        if (!builder->format && expected)
            builder->format = expected->format;
        td_model_builder_fail(builder, TD_INVALID_MODEL, "%.400s %s", entry.file.name,
                              entry.problem);
        return TD_OK;
    }
    td_known_file *known;
    TD_TRY(td_scan_read(&known, scan, &entry.file, NULL, err));
    known->claimed_by = folder->root;
    /* The table's stamp, in case the file changed since this scan first came upon it. */
    entry.file.stamp = known->table->file.stamp;
    td_model_builder_add_weights(builder, &entry.file, known->table);
    return TD_OK;
}

void td_scan_alias(td_scan *scan, const td_place *place, td_model *model, const char *alias)
{
    td_snapshot_add_alias(scan->snapshot, model, td_text_of(""), alias);
    if (place->store_length && place->store_length < strlen(alias))
        td_snapshot_add_alias(scan->snapshot, model, td_text_of(place->root->prefix),
                              alias + place->store_length);
}

td_status td_scan_track(td_scan *scan, td_model_builder *builder, td_error *err)
{
    TD_TRY(td_hold_if_written(builder, scan->options.watch, err));
    for (size_t i = 0; i < TD_ITEM_COUNT(&builder->members, td_member); i++) {
        const td_file *file = &TD_ITEMS(&builder->members, td_member)[i].file;
        if (!file->stamp.has_writer)
            continue;
        scan->snapshot->is_unsettled = true;
        td_known_file *known = td_snapshot_known_file(scan->snapshot, file->path);
        if (known)
            known->had_writer = true;
    }
    return TD_OK;
}

td_status td_scan_list(td_model **model, td_scan *scan, const td_place *place,
                       td_model_builder *builder, td_error *err)
{
    const td_snapshot *previous = scan->options.previous;
    td_model *old = previous ? td_snapshot_model(previous, td_text_of(builder->id)) : NULL;
    if (td_scan_track(scan, builder, err) != TD_OK ||
        td_hold_if_mixed(builder, old, &place->self, err) != TD_OK) {
        td_model_builder_free(builder);
        return err->code;
    }
    scan->snapshot->is_unsettled |= builder->error.code == TD_MODEL_CHANGED;
    TD_TRY(td_model_builder_finish(model, builder, old, scan->options.portable_revisions, err));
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
    td_model_builder builder;
    td_model_builder_init(&builder, place->prefix, name);
    td_model_builder_fail(&builder, TD_INVALID_MODEL, "%s %s", name, problem);
    td_model *model;
    return td_scan_list(&model, scan, place, &builder, err);
}

td_status td_scan_enter(td_scan *scan, td_place *place, td_visit_fn *visit, const td_place *lister,
                        const char *name, td_error *err)
{
    place->folder.links = &scan->links;
    place->folder.root = place->root;
    place->folder.watch = scan->options.watch;
    td_status status = td_arena_check(&place->folder.arena, err);
    if (status == TD_OK)
        status = td_folder_read(&place->folder, err);
    if (status == TD_OK) {
        status = (visit ? visit : scan->visit_by_layout)(scan, place, err);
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
    return td_scan_enter(scan, &place, visit, parent, directory->file.name, err);
}

/* ---- Directories and repos ---- */

static bool is_short_enough(const char *name)
{
    return strchr(name, '/') == strrchr(name, '/');
}

static void add_name(td_snapshot *snapshot, const td_directory *directory, const char *name,
                     td_claim claim)
{
    if (!is_short_enough(name))
        return;
    if (directory->commit && td_is_own_commit(directory->commit))
        claim = TD_CLAIM_COPY;
    td_repo repo = {td_arena_text(&snapshot->arena, name, strlen(name)), directory, claim};
    td_buffer_append(&snapshot->repos, &repo, sizeof repo);
}

td_status td_scan_name_repo(td_scan *scan, const td_place *place, const td_directory *directory,
                            const char *name, td_error *err)
{
    td_snapshot *snapshot = scan->snapshot;
    size_t way = place->store_length;
    if (!way && !is_short_enough(name))
        way = strlen(place->root->prefix);
    add_name(snapshot, directory, name, TD_CLAIM_WHOLE);
    if (way && way < strlen(name))
        add_name(snapshot, directory, name + way, TD_CLAIM_SHORTENED);
    TD_TRY(td_arena_check(&snapshot->arena, err));
    return td_buffer_check(&snapshot->repos, err);
}

static bool has_file(const td_place *place, const char *name)
{
    const td_entry *entry = td_folder_entry(&place->folder, name);
    return entry && entry->type == TD_ENTRY_FILE;
}

/* sentence-transformers numbers its modules; beside them lie exports, such as onnx/. */
static bool is_part(const td_place *place)
{
    return has_file(place->parent, "model_index.json") ||
           (has_file(place->parent, "modules.json") && strspn(place->self.name, "0123456789"));
}

static void hash_model(td_hash *hash, const td_model *model)
{
    td_hash_field(hash, model->id, strlen(model->id));
    td_hash_bytes(hash, model->fingerprint, TD_TAG_DIGITS);
    td_hash_u64(hash, (uint64_t)model->code);
    td_hash_u64(hash, model->history.is_edited);
    td_hash_u64(hash, model->history.served != NULL);
}

static td_status make_fingerprint(td_directory *directory, const char *real, td_error *err)
{
    td_hash hash = td_hash_begin();
    td_hash_field(&hash, directory->commit, directory->commit ? TD_COMMIT_DIGITS : 0);
    /* In a Hugging Face cache a file's tag depends on when its link was made. */
    if (strstr(real, "/models--"))
        td_hash_bytes(&hash, &directory->self.stamp.mtime, sizeof(struct timespec));
    td_hash_u64(&hash, directory->model_count);
    for (size_t i = 0; i < directory->model_count; i++) {
        hash_model(&hash, directory->models[i]);
        td_hash_u64(&hash, directory->models[i] == directory->main);
    }
    td_hash_u64(&hash, directory->side_files != NULL);
    if (directory->side_files)
        hash_model(&hash, directory->side_files);
    for (const td_directory *child = directory->children; child; child = child->next) {
        td_hash_field(&hash, child->self.name, strlen(child->self.name));
        td_hash_u64(&hash, child->is_part);
        td_hash_bytes(&hash, child->fingerprint, TD_TAG_DIGITS);
    }
    return td_hash_end_tag(directory->fingerprint, &hash, err);
}

td_status td_scan_record(td_scan *scan, td_place *place, const td_directory *contents,
                         td_error *err)
{
    if (!contents->model_count && !contents->side_files && !place->children)
        return TD_OK;
    td_arena *arena = &scan->snapshot->arena;
    td_directory *directory = td_arena_copy(arena, contents, sizeof *contents);
    if (!directory)
        return td_fail_memory(err);
    directory->self = td_file_copy(arena, &place->self);
    directory->children = place->children;
    const char *commit = place->root->only ? NULL : td_snapshot_commit(place->folder.real);
    directory->commit = commit ? td_arena_printf(arena, "%s", commit) : NULL;
    TD_TRY(td_arena_check(arena, err));
    TD_TRY(make_fingerprint(directory, place->folder.real, err));
    if (place->parent && !td_is_run_folder(place->self.name)) {
        directory->is_part = is_part(place);
        directory->next = place->parent->children;
        place->parent->children = directory;
    }
    directory->is_repo = directory->model_count || has_file(place, "model_index.json");
    if (directory->is_repo)
        return td_scan_name_repo(scan, place, directory, place->alias, err);
    return TD_OK;
}
