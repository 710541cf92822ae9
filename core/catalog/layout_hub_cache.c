/* A repository in a Hugging Face cache: each models--org--name/snapshots/<commit>/ holds links into
 * blobs/, and the files in refs/ name commits. The snapshot of refs/main is served as org/name, and
 * the others as org/name@<commit>. */
#include "core/base/util.h"
#include "core/catalog/place.h"
#include "core/catalog/refs.h"

static const char repo_mark[] = "models--";

typedef struct listing {
    td_scan *scan;
    td_place *snapshots;
    const td_refs *refs;
    const char *name; /* org/name */
    td_files cache_files;
} listing;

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

static size_t finding_count(const listing *l)
{
    return TD_ITEM_COUNT(&l->scan->section->findings, td_finding);
}

/* The findings from one snapshot, in whose names `label` stands for it. */
typedef struct found_run {
    size_t first, end;
    const char *label;
} found_run;

/* Repeats each id and alias with org/name@pin for the label, so that it outlasts a move of main. */
static void add_pin_aliases(const listing *l, found_run run, const char *pin)
{
    td_section *section = l->scan->section;
    const char *prefixes[] = {l->snapshots->prefix, l->snapshots->root->prefix};
    for (size_t i = run.first; i < run.end; i++) {
        td_finding found = TD_ITEMS(&section->findings, td_finding)[i];
        const char *name = found.type == TD_FOUND_MODEL   ? found.model->id
                           : found.type == TD_FOUND_ALIAS ? found.name
                                                          : NULL;
        for (size_t p = 0; name && p < TD_COUNT(prefixes); p++) {
            if (!td_starts_with(name, prefixes[p]) ||
                !td_starts_with(name + strlen(prefixes[p]), run.label))
                continue;
            const char *alias =
                td_arena_printf(&l->snapshots->folder.arena, "%s%s@%s%s", prefixes[p], l->name, pin,
                                name + strlen(prefixes[p]) + strlen(run.label));
            if (alias)
                td_section_add(section,
                               (td_finding){TD_FOUND_PIN_ALIAS, alias, .model = found.model});
            break;
        }
    }
}

static td_status name_snapshot(const listing *l, td_directory *snapshot, found_run run,
                               td_error *err)
{
    td_section *section = l->scan->section;
    const td_ref *refs;
    size_t count = td_refs_to(&refs, l->refs, snapshot->self.name);
    td_file *files = td_arena_alloc(&section->arena, count * sizeof *files);
    const char *whole =
        td_arena_printf(&l->snapshots->folder.arena, "%s%s", l->snapshots->prefix, l->name);
    if (!files || !whole)
        return td_fail_memory(err);
    snapshot->pin = snapshot->self.name;
    snapshot->refs = (td_files){files, count};
    snapshot->cache_files = l->cache_files;

    td_repo repo = {whole, snapshot, .place = whole};
    if (run.label == l->name) {
        /* Someone who fetched only onnx/ has not replaced the folder that holds the model. */
        bool is_model =
            snapshot->model_count || snapshot->is_pipeline || td_directory_has_gguf(snapshot);
        td_scan_name_repo(l->scan, l->snapshots,
                          (td_repo){whole, snapshot, is_model ? TD_CLAIM_WHOLE : TD_CLAIM_FOLDER,
                                    .place = whole});
        add_pin_aliases(l, run, snapshot->pin);
        /* A command that is given the repository's folder means its main weights. */
        if (!l->snapshots->parent->parent && snapshot->main)
            td_section_add(section, (td_finding){TD_FOUND_PIN_ALIAS, l->snapshots->root->alias,
                                                 .model = snapshot->main});
    }
    repo.pin = snapshot->pin;
    td_scan_name_repo(l->scan, l->snapshots, repo);
    for (size_t i = 0; i < count; i++) {
        files[i] = refs[i].file;
        repo.pin = refs[i].file.name;
        if (strcmp(repo.pin, snapshot->pin) == 0)
            continue;
        td_scan_name_repo(l->scan, l->snapshots, repo);
        add_pin_aliases(l, run, repo.pin);
    }
    return td_arena_check(&l->snapshots->folder.arena, err);
}

/* `label` stands for the snapshot in its models' ids. */
static td_status list_snapshot(const listing *l, const td_dirent *entry, const char *label,
                               td_error *err)
{
    const td_directory *before = SLIST_FIRST(&l->snapshots->children);
    found_run run = {finding_count(l), .label = label};
    TD_TRY(td_scan_descend(l->scan, l->snapshots, entry, label, NULL, err));
    run.end = finding_count(l);
    td_directory *recorded = SLIST_FIRST(&l->snapshots->children);
    return recorded != before && recorded->is_repo ? name_snapshot(l, recorded, run, err) : TD_OK;
}

/* A new ref or snapshot changes a folder, unless a ref that led nowhere is rewritten. */
static td_status list_cache_files(listing *l, td_error *err)
{
    td_arena *arena = &l->scan->section->arena;
    td_buffer files = {0};
    td_file folders[] = {td_file_copy(arena, &l->snapshots->self),
                         td_file_copy(arena, &l->snapshots->parent->self)};
    td_buffer_append(&files, folders, sizeof folders[0] * (l->refs->folders.length ? 1 : 2));
    td_buffer_append(&files, l->refs->folders.data, l->refs->folders.length);
    for (size_t i = 0; i < TD_ITEM_COUNT(&l->refs->list, td_ref); i++) {
        const td_ref *ref = &TD_ITEMS(&l->refs->list, td_ref)[i];
        if (!subdirectory(l->snapshots, ref->commit))
            td_buffer_append(&files, &ref->file, sizeof ref->file);
    }
    l->cache_files = (td_files){TD_ITEMS(&files, td_file), TD_ITEM_COUNT(&files, td_file)};
    return td_arena_adopt(arena, &files, err);
}

/* A repository may have no main, or only a config fetched since main moved. No other snapshot then
 * takes the id that main will have. */
static td_status visit_snapshots(td_scan *scan, td_place *snapshots, td_error *err)
{
    td_place *repo = snapshots->parent;
    td_arena *arena = &snapshots->folder.arena;
    listing l = {scan, snapshots, repo->refs,
                 .name = repo_name(arena, td_base_name(repo->folder.real))};
    TD_TRY(l.name ? list_cache_files(&l, err) : td_fail_memory(err));
    if (l.refs->main_problem)
        TD_TRY(td_scan_list_unusable(scan, repo, l.name, l.refs->main_problem, err));

    snapshots->names_children = true;
    const td_dirent *main = subdirectory(snapshots, l.refs->main);
    if (main)
        TD_TRY(list_snapshot(&l, main, l.name, err));
    for (size_t i = 0; i < snapshots->folder.count; i++) {
        const td_dirent *entry = &snapshots->folder.entries[i];
        const char *pinned = td_arena_printf(arena, "%s@%s", l.name, entry->file.name);
        if (!pinned)
            return td_fail_memory(err);
        if (entry->type == TD_ENTRY_UNUSABLE)
            TD_TRY(td_scan_list_unusable(scan, snapshots, pinned, entry->problem, err));
        if (entry->type == TD_ENTRY_DIRECTORY && entry != main)
            TD_TRY(list_snapshot(&l, entry, pinned, err));
    }
    return TD_OK;
}

static td_status visit(td_scan *scan, td_place *place, td_error *err)
{
    if (subdirectory(place, "blobs"))
        td_section_watch(scan->section, place->folder.watch, subdirectory(place, "blobs")->real,
                         NULL);

    /* The repository's name takes the place of its directory's. */
    if (place->parent)
        place->prefix = place->parent->prefix;
    place->store_length = strlen(place->prefix);
    const td_dirent *snapshots = td_folder_entry(&place->folder, "snapshots");
    if (snapshots && snapshots->type == TD_ENTRY_UNUSABLE)
        return td_scan_list_unusable(scan, place, td_base_name(place->folder.real),
                                     snapshots->problem, err);
    if (!subdirectory(place, "snapshots"))
        return TD_OK;

    /* A writer moves a ref after it has made the snapshot, so the refs are read first. */
    td_refs refs;
    td_status status = td_refs_read(&refs, &place->folder, err);
    place->refs = &refs;
    if (status == TD_OK)
        status = td_scan_descend(scan, place, snapshots, "", visit_snapshots, err);
    place->refs = NULL;
    td_refs_free(&refs);
    return status;
}

const td_layout td_layout_hub_cache = {claims, visit};
