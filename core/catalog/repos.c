/* Records directories in the snapshot, and names those that are repos. */
#include "core/catalog/repos.h"

#include "core/base/nearest.h"

static bool is_short_enough(const char *name)
{
    return strchr(name, '/') == strrchr(name, '/');
}

static void add_name(td_snapshot *snapshot, const td_directory *directory, const char *name,
                     bool is_shortened)
{
    if (!is_short_enough(name))
        return;
    td_repo repo = {td_arena_text(&snapshot->arena, name, strlen(name)), directory, is_shortened};
    td_buffer_append(&snapshot->repos, &repo, sizeof repo);
}

td_status td_scan_name_repo(td_scan *scan, const td_place *place, const td_directory *directory,
                            const char *name, td_error *err)
{
    td_snapshot *snapshot = scan->snapshot;
    size_t way = place->store_length;
    if (!way && !is_short_enough(name))
        way = strlen(place->root->prefix);
    add_name(snapshot, directory, name, false);
    if (way && way < strlen(name))
        add_name(snapshot, directory, name + way, true);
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
    if (place->parent) {
        directory->is_part = is_part(place);
        directory->next = place->parent->children;
        place->parent->children = directory;
    }
    directory->is_repo = directory->model_count || has_file(place, "model_index.json");
    if (directory->is_repo)
        return td_scan_name_repo(scan, place, directory, place->alias, err);
    return td_arena_check(arena, err);
}

/* ---- Lookups ---- */

static const td_repo *end_of_repos(const td_snapshot *snapshot)
{
    const td_repo *repos = TD_ITEMS(&snapshot->repos, td_repo);
    return repos ? repos + TD_ITEM_COUNT(&snapshot->repos, td_repo) : NULL;
}

td_status td_repo_find(const td_repo **found, const td_snapshot *snapshot, td_text name,
                       td_error *err)
{
    const td_repo *best = NULL, *rival = NULL;
    for (const td_repo *r = TD_ITEMS(&snapshot->repos, td_repo); r != end_of_repos(snapshot); r++) {
        if (!td_text_is(name, r->name))
            continue;
        if (!best || (best->is_shortened && !r->is_shortened)) {
            best = r;
            rival = NULL;
        } else if (best->is_shortened == r->is_shortened) {
            rival = r;
        }
    }
    *found = best;
    if (!rival)
        return TD_OK;
    return td_fail(err, TD_AMBIGUOUS_ALIAS,
                   "'%.*s' fits several served directories; serve the one that you mean under a "
                   "name of its own, as org/name=DIR",
                   TD_SHOW(name));
}

td_status td_repo_fail_missing(const td_snapshot *snapshot, td_text name, td_error *err)
{
    td_nearest nearest = {.wanted = name, .most = TD_NEAREST_MOST};
    for (const td_repo *r = TD_ITEMS(&snapshot->repos, td_repo); r != end_of_repos(snapshot); r++) {
        const char *at = strrchr(r->name, '@');
        if (!at)
            td_nearest_offer(&nearest, td_text_of(r->name));
        else if (!td_text_compare(name, (td_text){r->name, (size_t)(at - r->name)}))
            return td_fail(err, TD_MODEL_NOT_FOUND,
                           "the served cache has no weights at refs/main of '%.*s'; ask for "
                           "revision %.100s. A client that downloads into the served cache causes "
                           "this; give it its own HF_HUB_CACHE",
                           TD_SHOW(name), at + 1);
    }
    return td_fail(err, TD_MODEL_NOT_FOUND,
                   "no repo is named '%.*s'%s a repo is a directory, name or org/name, that holds "
                   "a model",
                   TD_SHOW(name), nearest.count ? td_nearest_hint(&nearest) : ";");
}
