/* Models of one file, with any external data that it names. */
#include "core/catalog/grouping.h"
#include "core/formats/limits.h"
#include "core/formats/registry.h"

static td_status add_external_data(td_grouping *g, td_draft *draft, const td_table *table,
                                   td_error *err)
{
    for (size_t i = 0; i < table->external_count; i++) {
        const td_external *external = &table->externals[i];
        td_entry data;
        TD_TRY(td_folder_find_file(&data, g->folder, external->path, err));
        if (data.type != TD_ENTRY_FILE) {
            td_group_take(g, external->path);
            td_draft_fail(draft, TD_INVALID_MODEL, "its data file %.400s %s", external->path,
                          data.problem);
            continue;
        }
        /* Data that is a sound model by itself, such as a safetensors file, stays listed. */
        td_known_file *known;
        TD_TRY(td_scan_read(&known, g->scan, &data.file, NULL, err));
        if (!known->table->tensor_count)
            known->claimed_by = g->place->root;

        td_error cause;
        if (data.file.stamp.size < external->bytes_needed) {
            td_status code =
                td_fail_truncated(&cause, data.file.stamp.size, external->bytes_needed);
            td_draft_fail(draft, code, "%.400s: %.500s", external->path, cause.message);
        }
        td_draft_add_data(draft, &data.file);
    }
    return TD_OK;
}

static td_status list_single(td_grouping *g, const td_entry *entry, bool needs_externals,
                             td_error *err)
{
    const char *name = entry->file.name;
    if (!td_group_wants(g, name) || !td_group_is_free(g, entry))
        return TD_OK;
    td_known_file *known = NULL;
    if (entry->type == TD_ENTRY_FILE)
        TD_TRY(td_scan_read(&known, g->scan, &entry->file, NULL, err));
    if (!(known ? known->table->importer : td_importer_by_name(name)) ||
        (needs_externals && !(known && known->table->external_count)))
        return TD_OK;

    td_draft draft;
    td_draft_init(&draft, g->place->prefix, name);
    const char *stale_index = g->stale_index[entry - g->folder->entries];
    if (stale_index)
        td_draft_warn(&draft, "%s is stale: none of the shards that it names exists", stale_index);
    td_status status = td_group_add_weights(g, &draft, name, err);
    if (status == TD_OK && known && draft.members.length)
        status = add_external_data(g, &draft, known->table, err);
    return td_group_list(g, &draft, name, status, err);
}

td_status td_group_single_with_externals(td_grouping *g, const td_entry *entry, td_error *err)
{
    return list_single(g, entry, true, err);
}

td_status td_group_other_single(td_grouping *g, const td_entry *entry, td_error *err)
{
    return list_single(g, entry, false, err);
}
