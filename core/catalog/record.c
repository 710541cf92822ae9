#include "core/catalog/record.h"

#include "core/model/names.h"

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
