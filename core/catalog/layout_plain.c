/* An ordinary directory. Indexes claim their shards, numbered shards claim each other, a model
 * claims its external data, and each file that is left is a model if its content says so. */
#include "core/base/util.h"
#include "core/catalog/grouping.h"
#include "core/catalog/record.h"
#include "core/model/names.h"

enum { MAX_SIDE_FILES = 64 };

/* A candidate without weights counts only where there is nothing else. */
static void choose_main_weights(td_grouping *g)
{
    const td_candidate *candidates = TD_ITEMS(&g->candidates, td_candidate);
    size_t count = TD_ITEM_COUNT(&g->candidates, td_candidate), with_weights = 0;
    for (size_t i = 0; i < count; i++)
        with_weights += candidates[i].has_weights;
    bool counted = with_weights > 0, alone = (counted ? with_weights : count) == 1;

    unsigned best = TD_NOT_MAIN;
    for (size_t i = 0; i < count; i++)
        if (candidates[i].has_weights == counted && candidates[i].preference < best)
            best = candidates[i].preference;
    for (size_t i = 0; i < count; i++) {
        if (candidates[i].has_weights != counted || candidates[i].preference != best ||
            (!alone && best == TD_NOT_MAIN))
            continue;
        if (!g->place->root->only)
            td_scan_alias(g->scan, g->place, candidates[i].model, g->place->alias);
        if (!g->contents.main)
            g->contents.main = candidates[i].model;
    }
}

static td_status hold_side_files(td_grouping *g, td_error *err)
{
    td_draft draft;
    td_draft_init(&draft, g->place->prefix, "");
    td_group_add_side_files(g, &draft, false);
    if (td_scan_track(g->scan, &draft, err) != TD_OK) {
        td_draft_free(&draft);
        return err->code;
    }
    TD_TRY(td_draft_finish(&g->contents.side_files, &draft, NULL,
                           g->scan->options.portable_revisions, err));
    return td_snapshot_add_unlisted(g->scan->snapshot, g->contents.side_files, err);
}

static td_status record(td_grouping *g, td_error *err)
{
    size_t count = g->contents.model_count = TD_ITEM_COUNT(&g->candidates, td_candidate), sound = 0;
    if (count)
        g->contents.models = td_arena_alloc(&g->scan->snapshot->arena, count * sizeof(td_model *));
    if (count && !g->contents.models)
        return td_fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        g->contents.models[i] = TD_ITEMS(&g->candidates, td_candidate)[i].model;
        sound += g->contents.models[i]->code == TD_OK;
    }
    if (!sound && g->side_files.length && !g->place->root->only)
        TD_TRY(hold_side_files(g, err));
    return td_scan_record(g->scan, g->place, &g->contents, err);
}

static td_status note_side_file(td_grouping *g, const td_entry *entry, td_error *err)
{
    bool is_template = td_ends_with(entry->file.name, ".jinja") &&
                       strcmp(g->place->self.name, "additional_chat_templates") == 0;
    if ((is_template || td_is_side_file(entry->file.name)) &&
        TD_ITEM_COUNT(&g->side_files, const td_entry *) < MAX_SIDE_FILES)
        td_buffer_append(&g->side_files, &entry, sizeof(const td_entry *));
    return td_buffer_check(&g->side_files, err);
}

/* What else a Hugging Face cache holds: data sets, Spaces, and blobs that its snapshots link to. */
static bool is_cache_furniture(const td_folder *folder, const char *name)
{
    if (strcmp(name, "blobs") != 0)
        return td_starts_with(name, "datasets--") || td_starts_with(name, "spaces--");
    for (size_t i = 0; i < folder->count; i++)
        if (td_starts_with(folder->entries[i].file.name, "models--"))
            return true;
    return false;
}

static td_status descend(td_grouping *g, const td_entry *entry, td_error *err)
{
    const char *name = entry->file.name;
    if (g->place->root->only || g->taken[entry - g->folder->entries] ||
        strcmp(name, "lost+found") == 0 || is_cache_furniture(g->folder, name) ||
        td_is_wandb_run(td_base_name(g->folder->real), name))
        return TD_OK;
    if (entry->type == TD_ENTRY_DIRECTORY)
        return td_scan_descend(g->scan, g->place, entry, name, NULL, err);
    /* A bad link to a side file is a warning on the models beside it. A dangling one without an
     * extension probably stood for a directory, such as one on a disk that is not mounted. */
    bool lost_directory = entry->type == TD_ENTRY_UNUSABLE && !strchr(name, '.');
    if ((entry->refused || lost_directory) && !td_is_side_file(name))
        return td_scan_list_unusable(g->scan, g->place, name, entry->problem, err);
    return TD_OK;
}

static td_status visit(td_scan *scan, td_place *place, td_error *err)
{
    static td_pass_fn *const passes[] = {note_side_file,        td_group_index,
                                         td_group_shard_set,    td_group_single_with_externals,
                                         td_group_other_single, descend};

    td_folder *folder = &place->folder;
    td_grouping g = {.scan = scan, .place = place, .folder = folder};
    g.taken = td_arena_alloc(&folder->arena, folder->count * sizeof *g.taken);
    g.stale_index = td_arena_alloc(&folder->arena, folder->count * sizeof *g.stale_index);
    td_status status = td_arena_check(&folder->arena, err);
    if (status == TD_OK)
        status = td_group_find_scale_files(&g, err);
    for (size_t pass = 0; pass < TD_COUNT(passes); pass++)
        for (size_t i = 0; status == TD_OK && i < folder->count; i++)
            status = passes[pass](&g, &folder->entries[i], err);
    choose_main_weights(&g);
    if (status == TD_OK)
        status = record(&g, err);
    td_buffer_free(&g.side_files);
    td_buffer_free(&g.scale_files);
    td_buffer_free(&g.candidates);
    return status == TD_OK ? td_arena_check(&folder->arena, err) : status;
}

const td_layout td_layout_plain = {.claims = NULL, .visit = visit};
