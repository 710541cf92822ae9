#include "core/catalog/grouping.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/registry.h"
#include "core/model/names.h"

bool td_group_is_free(const td_grouping *g, const td_entry *entry)
{
    if (g->taken[entry - g->folder->entries] || entry->leads_to_directory ||
        td_is_never_a_model(entry->file.name))
        return false;
    const td_known_file *known = td_snapshot_known_file(g->scan->snapshot, entry->file.path);
    return !known || known->claimed_by != g->place->root;
}

bool td_group_wants(const td_grouping *g, const char *name)
{
    const td_entry *entry = td_folder_entry(g->folder, name);
    return !g->place->root->only || (entry && entry->named);
}

void td_group_take(td_grouping *g, const char *name)
{
    const td_entry *entry = td_folder_entry(g->folder, name);
    if (entry)
        g->taken[entry - g->folder->entries] = true;
}

td_status td_group_add_weights(td_grouping *g, td_draft *draft, const char *name, td_error *err)
{
    td_group_take(g, name);
    return td_scan_add_weights(g->scan, draft, g->folder, name, err);
}

static void add_side_file(td_draft *draft, const td_entry *entry)
{
    if (entry->type == TD_ENTRY_FILE)
        td_draft_add_file(draft, &entry->file);
    else if (entry->type == TD_ENTRY_UNUSABLE)
        td_draft_warn(draft, "%s %s", entry->file.name, entry->problem);
}

static bool is_in_run_folder(const td_place *place)
{
    return place->parent && (td_is_run_folder(place->self.name) || is_in_run_folder(place->parent));
}

void td_group_add_side_files(const td_grouping *g, td_draft *draft, bool has_weights)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&g->side_files, const td_entry *); i++) {
        const td_entry *entry = TD_ITEMS(&g->side_files, const td_entry *)[i];
        /* This is also what trackers call the settings of a run. */
        if (strcmp(entry->file.name, "config.yaml") != 0 ||
            (has_weights && !is_in_run_folder(g->place)))
            add_side_file(draft, entry);
    }
}

static int owner_order(const void *a, const void *b)
{
    return td_text_compare(*(const td_text *)a, *(const td_text *)b);
}

td_status td_group_find_scale_files(td_grouping *g, td_error *err)
{
    for (const td_entry *e = g->folder->entries; e < g->folder->entries + g->folder->count; e++) {
        td_scale_file file = {td_scale_file_owner(e->file.name), e->file.name};
        if (file.owner.data && !e->leads_to_directory)
            td_buffer_append(&g->scale_files, &file, sizeof file);
    }
    td_buffer_sort(&g->scale_files, sizeof(td_scale_file), owner_order);
    return td_buffer_check(&g->scale_files, err);
}

static void note_scale_file(const td_grouping *g, td_draft *draft, const char *name)
{
    size_t count = TD_ITEM_COUNT(&g->scale_files, td_scale_file);
    for (td_text start = {name, 0}; count && name[start.length]; start.length++) {
        if (start.length && !strchr("._-", name[start.length]))
            continue;
        const td_scale_file *found =
            bsearch(&start, g->scale_files.data, count, sizeof *found, owner_order);
        if (found && strcmp(found->name, name) != 0)
            draft->scale_file = td_arena_printf(&draft->arena, "%s", found->name);
    }
}

td_status td_group_list(td_grouping *g, td_draft *draft, const char *name, td_status filled,
                        td_error *err)
{
    td_arena *arena = &g->folder->arena;
    const char *stem = td_model_stem(arena, name);
    const char *alias = stem ? td_arena_printf(arena, "%s%s", g->place->prefix, stem) : NULL;
    if (filled != TD_OK || !alias) {
        td_draft_free(draft);
        return filled != TD_OK ? filled : td_fail_memory(err);
    }
    td_group_add_side_files(g, draft, true);
    note_scale_file(g, draft, name);

    /* Looked up, not matched, or in a folder of runs each model would get every config. */
    static const char *const own_configs[] = {"_config.json", ".config.json", ".onnx.json",
                                              ".yaml"};
    for (size_t i = 0; i < TD_COUNT(own_configs); i++) {
        const char *config = td_arena_printf(arena, "%s%s", stem, own_configs[i]);
        if (config && td_folder_entry(g->folder, config))
            add_side_file(draft, td_folder_entry(g->folder, config));
    }

    /* Any file beside an index that cannot be read may be just one of its shards. */
    bool hides_shards = draft->index && draft->index->code != TD_OK;
    td_candidate made;
    TD_TRY(td_scan_list(&made.model, g->scan, g->place, draft, err));
    if (!made.model)
        return TD_OK;
    td_scan_alias(g->scan, g->place, made.model, alias);
    made.preference = td_main_weights_preference(name, stem, made.model->format);
    made.has_weights = td_index_extension(name) ? made.model->weight_count > 0 || hides_shards
                                                : made.model->format || td_importer_by_name(name);
    td_buffer_append(&g->candidates, &made, sizeof made);
    return td_buffer_check(&g->candidates, err);
}
