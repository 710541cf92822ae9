/* Models of several shards, which an index lists or their numbers tie together. */
#include <inttypes.h>

#include "core/catalog/grouping.h"
#include "core/formats/registry.h"
#include "core/model/names.h"

/* ---- Numbered shards ---- */

static bool has_shard(td_grouping *g, const td_shard_name *set, uint64_t number)
{
    const char *name = td_shard_sibling(&g->folder->arena, set, number);
    return name && td_folder_entry(g->folder, name);
}

/* Most sets count from 1. Some count from 0, and those up to either N or N - 1. */
static uint64_t first_number(td_grouping *g, const td_shard_name *set)
{
    return has_shard(g, set, 0) ? 0 : 1;
}

static td_status add_shard_set(td_grouping *g, td_draft *draft, const td_shard_name *set,
                               td_error *err)
{
    uint64_t first = first_number(g, set), last = set->count;
    if (first == 0 && !has_shard(g, set, last)) {
        td_draft_warn(draft,
                      "its shards count from 0 and no index lists them; if there is also a "
                      "shard %" PRIu64 ", it is missing",
                      last);
        last--;
    }
    for (uint64_t number = first; number <= last; number++) {
        const char *name = td_shard_sibling(&g->folder->arena, set, number);
        TD_TRY(name ? td_group_add_weights(g, draft, name, err) : td_fail_memory(err));
    }
    return TD_OK;
}

td_status td_group_shard_set(td_grouping *g, const td_entry *entry, td_error *err)
{
    td_shard_name set;
    if (!td_parse_shard_name(&set, entry->file.name) || !td_group_wants(g, entry->file.name) ||
        !td_group_is_free(g, entry))
        return TD_OK;

    const char *first = td_shard_sibling(&g->folder->arena, &set, first_number(g, &set));
    if (!first)
        return td_fail_memory(err);
    td_draft draft;
    td_draft_init(&draft, g->place->prefix, first);
    td_status status = add_shard_set(g, &draft, &set, err);
    if (status != TD_OK || draft.format)
        return td_group_list(g, &draft, first, status, err);
    td_draft_free(&draft); /* numbered files of some other kind */
    return TD_OK;
}

/* ---- Indexes ---- */

/* The weights that an index stands for once none of its own shards is left: a set or a single file
 * with its stem and extension. */
static const td_entry *find_successor(td_grouping *g, const char *index_name)
{
    const char *stem = td_model_stem(&g->folder->arena, index_name);
    for (size_t i = 0; stem && i < g->folder->count; i++) {
        const td_entry *entry = &g->folder->entries[i];
        if (!td_ends_with(entry->file.name, td_index_extension(index_name)) ||
            !td_group_is_free(g, entry))
            continue;
        const char *its_stem = td_model_stem(&g->folder->arena, entry->file.name);
        if (its_stem && strcmp(its_stem, stem) == 0)
            return entry;
    }
    return NULL;
}

static td_status count_present(size_t *present, td_grouping *g, const td_table *index,
                               td_error *err)
{
    *present = 0;
    for (size_t i = 0; i < index->external_count; i++) {
        td_entry shard;
        TD_TRY(td_folder_find_file(&shard, g->folder, index->externals[i].path, err));
        *present += shard.type != TD_ENTRY_ABSENT;
    }
    return TD_OK;
}

static bool index_is_wanted(const td_grouping *g, const td_table *index, const td_entry *successor)
{
    bool wanted = td_group_wants(g, td_base_name(index->file.name));
    for (size_t i = 0; i < index->external_count; i++)
        wanted |= td_group_wants(g, index->externals[i].path);
    td_shard_name set, other;
    if (wanted || !successor || !td_parse_shard_name(&set, successor->file.name))
        return wanted;
    for (const td_entry *e = g->folder->entries; e < g->folder->entries + g->folder->count; e++)
        wanted |= e->named && td_parse_shard_name(&other, e->file.name) &&
                  td_same_shard_set(&set, &other);
    return wanted;
}

static td_status fill_from_index(td_grouping *g, td_draft *draft, const td_table *index,
                                 const td_entry *successor, td_error *err)
{
    td_shard_name set;
    if (index->code != TD_OK)
        td_draft_blame(draft, index->file.name, index);
    if (successor && td_parse_shard_name(&set, successor->file.name)) {
        if (index->code == TD_OK)
            td_draft_warn(draft,
                          "%s is stale: none of the shards that it names exists, so those "
                          "beside it are served",
                          index->file.name);
        TD_TRY(add_shard_set(g, draft, &set, err));
    } else {
        draft->index = index;
        for (size_t i = 0; i < index->external_count; i++)
            TD_TRY(td_group_add_weights(g, draft, index->externals[i].path, err));
    }
    td_draft_add_file(draft, &index->file);
    return TD_OK;
}

td_status td_group_index(td_grouping *g, const td_entry *entry, td_error *err)
{
    const char *name = entry->file.name;
    if (!td_index_extension(name) || entry->leads_to_directory)
        return TD_OK;
    td_group_take(g, name);
    if (entry->type != TD_ENTRY_FILE)
        return td_group_wants(g, name)
                   ? td_scan_list_unusable(g->scan, g->place, name, entry->problem, err)
                   : TD_OK;

    td_known_file *known;
    size_t present;
    TD_TRY(td_scan_read(&known, g->scan, &entry->file, &td_shard_index_importer, err));
    TD_TRY(count_present(&present, g, known->table, err));
    const td_entry *successor = present ? NULL : find_successor(g, name);
    td_shard_name set;
    if (successor && known->table->code == TD_OK &&
        !td_parse_shard_name(&set, successor->file.name)) {
        g->stale_index[successor - g->folder->entries] = name;
        return TD_OK;
    }
    if (!index_is_wanted(g, known->table, successor))
        return TD_OK;

    td_draft draft;
    td_draft_init(&draft, g->place->prefix, name);
    return td_group_list(g, &draft, name, fill_from_index(g, &draft, known->table, successor, err),
                         err);
}
