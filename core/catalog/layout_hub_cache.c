/* A repository in a Hugging Face cache: models--org--name/snapshots/<commit>/ holds links into
 * blobs/, and refs/main names the current commit. It is served as org/name. */
#include "core/base/util.h"
#include "core/catalog/place.h"

static const char repo_mark[] = "models--";

enum { MAX_REF_BYTES = 128 };

static const td_dirent *subdirectory(const td_place *place, const char *name)
{
    const td_dirent *entry = td_folder_entry(&place->folder, name);
    return entry && entry->type == TD_ENTRY_DIRECTORY ? entry : NULL;
}

static bool claims(const td_place *place)
{
    return td_starts_with(td_base_name(place->folder.real), repo_mark) &&
           td_is_utf8(td_text_of(td_base_name(place->folder.real))) &&
           (subdirectory(place, "snapshots") || subdirectory(place, "blobs"));
}

static char *repo_name(td_arena *arena, const char *directory)
{
    char *name = td_arena_printf(arena, "%s", directory + strlen(repo_mark));
    char *dashes = name ? strstr(name, "--") : NULL;
    if (dashes) {
        *dashes = '/';
        memmove(dashes + 1, dashes + 2, strlen(dashes + 2) + 1);
    }
    return name;
}

/* The commit in refs/main; "" if there is none. */
static td_status read_main_ref(const char **commit, td_dirent *ref, td_folder *repo, td_error *err)
{
    *commit = "";
    TD_TRY(td_folder_find_file(ref, repo, "refs/main", err));
    if (ref->type == TD_ENTRY_UNUSABLE)
        return td_fail(err, TD_IO_ERROR, "refs/main %s", ref->problem);
    if (ref->type != TD_ENTRY_FILE)
        return TD_OK;

    char text[MAX_REF_BYTES];
    size_t length = td_min(ref->file.stamp.size, sizeof text);
    td_status status = td_file_read_start(text, &ref->file, length, err);
    if (status != TD_OK)
        return status == TD_STALE_FILE ? TD_OK : status;
    td_text trimmed = td_text_trim((td_text){text, length});
    *commit = td_arena_text(&repo->arena, trimmed.data, trimmed.length);
    return *commit ? TD_OK : td_fail_memory(err);
}

/* Stores the ref in the snapshot directory that was just recorded, and adds the repo name
 * "org/name@commit" for it. */
static td_status note_commit(td_scan *scan, td_place *snapshots, const char *name,
                             const td_file *ref, td_error *err)
{
    td_directory *current = SLIST_FIRST(&snapshots->children);
    if (!current)
        return TD_OK;
    current->ref = td_file_copy(&scan->section->arena, ref);
    if (!current->is_repo)
        return TD_OK;
    const char *pinned = td_arena_printf(&snapshots->folder.arena, "%s%s@%s", snapshots->prefix,
                                         name, current->self.name);
    if (pinned)
        td_scan_name_repo(scan, snapshots, current, pinned);
    return td_arena_check(&snapshots->folder.arena, err);
}

/* A repository may have no main, or only a config fetched since main moved. Its snapshots are then
 * served as org/name@commit, so that none takes the id that main will have. */
static td_status visit_snapshots(td_scan *scan, td_place *snapshots, td_error *err)
{
    td_place *repo = snapshots->parent;
    td_arena *arena = &snapshots->folder.arena;
    const char *commit = "", *name = repo_name(arena, td_base_name(repo->folder.real));
    td_dirent ref;
    td_status status =
        name ? read_main_ref(&commit, &ref, &repo->folder, err) : td_fail_memory(err);
    if (status == TD_IO_ERROR) {
        const char *problem = td_arena_printf(arena, "has no main: %s", err->message);
        status =
            problem ? td_scan_list_unusable(scan, repo, name, problem, err) : td_fail_memory(err);
    }
    TD_TRY(status);

    const td_dirent *current = subdirectory(snapshots, commit);
    size_t listed = scan->section->model_count;
    if (current)
        TD_TRY(td_scan_descend(scan, snapshots, current, name, NULL, err));
    if (scan->section->model_count > listed)
        return note_commit(scan, snapshots, name, &ref.file, err);
    for (size_t i = 0; i < snapshots->folder.count; i++) {
        const td_dirent *snapshot = &snapshots->folder.entries[i];
        const char *pinned = td_arena_printf(arena, "%s@%s", name, snapshot->file.name);
        if (pinned && snapshot->type == TD_ENTRY_UNUSABLE)
            TD_TRY(td_scan_list_unusable(scan, snapshots, pinned, snapshot->problem, err));
        if (snapshot->type == TD_ENTRY_DIRECTORY)
            TD_TRY(pinned ? td_scan_descend(scan, snapshots, snapshot, pinned, NULL, err)
                          : td_fail_memory(err));
    }
    return TD_OK;
}

static td_status visit(td_scan *scan, td_place *place, td_error *err)
{
    static const char *const watched[] = {"refs", "blobs"};
    for (size_t i = 0; i < TD_COUNT(watched); i++)
        if (subdirectory(place, watched[i]))
            td_section_watch(scan->section, place->folder.watch,
                             subdirectory(place, watched[i])->real, NULL);

    /* The repository's name takes the place of its directory's. */
    if (place->parent)
        place->prefix = place->parent->prefix;
    place->store_length = strlen(place->prefix);
    const td_dirent *snapshots = td_folder_entry(&place->folder, "snapshots");
    if (snapshots && snapshots->type == TD_ENTRY_UNUSABLE)
        return td_scan_list_unusable(scan, place, td_base_name(place->folder.real),
                                     snapshots->problem, err);
    return subdirectory(place, "snapshots")
               ? td_scan_descend(scan, place, snapshots, "", visit_snapshots, err)
               : TD_OK;
}

const td_layout td_layout_hub_cache = {claims, visit};
