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
    if (place->parent && !td_is_run_folder(place->self.name)) {
        directory->is_part = is_part(place);
        directory->next = place->parent->children;
        place->parent->children = directory;
    }
    directory->is_repo = directory->model_count || has_file(place, "model_index.json");
    if (directory->is_repo)
        return td_scan_name_repo(scan, place, directory, place->alias, err);
    return td_arena_check(arena, err);
}
