#include "core/catalog/distributed.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/registry.h"
#include "core/model/names.h"

#define UNFINISHED "let a save or copy that is under way finish, or save the checkpoint again"

static bool is_wanted(const td_place *place, const td_dirent *entry)
{
    return !entry->leads_to_directory && (!place->root->only || entry->named);
}

/* Reads the number between `before` and `after` at the start of the name, and moves past it. */
static bool take_number(uint64_t *number, const char **name, const char *before, const char *after)
{
    if (!td_starts_with(*name, before))
        return false;
    td_text digits = {*name + strlen(before), strspn(*name + strlen(before), "0123456789")};
    *name = digits.data + digits.length;
    return td_parse_u64(number, digits) && *number < TD_MAX_FILES && td_starts_with(*name, after);
}

/* ---- .metadata and *.distcp ---- */

static td_status add_metadata(td_model_builder *builder, td_scan *scan, const td_dirent *entry,
                              const char *name, td_error *err)
{
    if (!entry || entry->type == TD_ENTRY_ABSENT) {
        td_model_builder_fail(builder, TD_INVALID_MODEL,
                              "the distributed checkpoint has no %s, which is saved last and which "
                              "a copy may skip; " UNFINISHED,
                              name);
    } else if (entry->type != TD_ENTRY_FILE) {
        td_model_builder_fail(builder, TD_INVALID_MODEL, "%s %s", name,
                              entry->problem ? entry->problem : "is no file; remove it");
    } else {
        td_known_file *known;
        TD_TRY(td_scan_read(&known, scan, &entry->file, &td_distributed_importer, err));
        td_model_builder_add_weights(builder, &entry->file, known->table);
    }
    return TD_OK;
}

/* The data files are not read. A table needs one of them to be as long as its last record. */
static td_status add_data(td_model_builder *builder, td_folder *folder, bool *claimed,
                          const td_external *external, td_error *err)
{
    const td_dirent *listed = td_folder_entry(folder, external->path);
    if (listed)
        claimed[listed - folder->entries] = true;
    td_dirent data;
    TD_TRY(td_folder_find_file(&data, folder, external->path, err));
    if (data.type != TD_ENTRY_FILE) {
        td_model_builder_fail(builder, TD_INVALID_MODEL, "%.400s %s", external->path, data.problem);
        return TD_OK;
    }
    if (data.file.stamp.size < external->bytes_needed)
        td_model_builder_fail(builder, TD_INVALID_MODEL,
                              "%.400s is truncated: it has %" PRIu64 " bytes and needs %" PRIu64
                              "; " UNFINISHED,
                              external->path, data.file.stamp.size, external->bytes_needed);
    td_model_builder_add_data(builder, &data.file);
    return TD_OK;
}

/* Without collectives, each rank writes a __RANK.metadata of its own beside its __RANK_N.distcp. */
static td_status add_rank_metadata(td_model_builder *builder, td_scan *scan, td_folder *folder,
                                   uint64_t ranks, td_error *err)
{
    for (uint64_t rank = 0; rank < ranks && builder->error.code == TD_OK; rank++) {
        const char *name = td_arena_printf(&folder->arena, "__%" PRIu64 TD_DCP_METADATA, rank);
        TD_TRY(name ? add_metadata(builder, scan, td_folder_entry(folder, name), name, err)
                    : td_fail_memory(err));
    }
    return TD_OK;
}

td_status td_find_distcp(const char **name, td_model_builder *builder, td_scan *scan,
                         td_place *place, bool *claimed, td_error *err)
{
    td_folder *folder = &place->folder;
    const td_dirent *shared = &folder->dcp_metadata;
    bool has_shared = shared->type != TD_ENTRY_ABSENT && !shared->leads_to_directory;
    bool wanted = has_shared && is_wanted(place, shared), has_data = false, has_own = false;
    uint64_t ranks = 0, rank;
    for (size_t i = 0; i < folder->count; i++) {
        const td_dirent *entry = &folder->entries[i];
        const char *rest = entry->file.name;
        bool has_rank = take_number(&rank, &rest, "__", "");
        bool is_own = has_rank && strcmp(rest, TD_DCP_METADATA) == 0;
        if (entry->leads_to_directory || !(is_own || td_ends_with(rest, ".distcp")))
            continue;
        claimed[i] = true;
        wanted |= is_wanted(place, entry);
        has_own |= is_own;
        has_data |= !is_own;
        ranks = has_rank ? td_max(ranks, rank + 1) : ranks;
    }
    *name = NULL;
    if (!wanted)
        return TD_OK;

    bool is_by_rank = has_own && !has_shared;
    const char *entry_name = is_by_rank ? "__0" TD_DCP_METADATA : TD_DCP_METADATA;
    td_model_builder_init(builder, place->prefix, entry_name);
    builder->is_distributed = true;
    builder->format = td_distributed_importer.format;
    TD_TRY(is_by_rank ? add_rank_metadata(builder, scan, folder, ranks, err)
                      : add_metadata(builder, scan, shared, entry_name, err));
    if (!has_data && builder->error.code != TD_OK) /* other programs use that name too */
        return TD_OK;
    for (size_t i = 0, tables = builder->weight_count; i < tables; i++) {
        const td_table *table = TD_ITEMS(&builder->members, td_member)[i].table;
        for (size_t e = 0; e < table->external_count; e++)
            TD_TRY(add_data(builder, folder, claimed, &table->externals[e], err));
    }
    *name = entry_name;
    return TD_OK;
}

/* ---- Safetensors ---- */

/* shard-RANK-model-PART-of-PARTS.safetensors, where both count from 1 */
typedef struct rank_name {
    uint64_t rank, part, parts;
} rank_name;

static bool parse_rank_name(rank_name *parsed, const char *name)
{
    return take_number(&parsed->rank, &name, "shard-", "") &&
           take_number(&parsed->part, &name, "-model-", "") &&
           take_number(&parsed->parts, &name, "-of-", ".safetensors");
}

/* Nothing lists these files, so their names are the only sign of one that is missing. */
static void check_numbers(td_model_builder *builder)
{
    enum { HAS_RANK = 1, HAS_PART = 2 };
    uint8_t seen[TD_MAX_FILES] = {0};
    uint64_t ranks = 0, parts = 0, unnumbered = 0;
    for (size_t i = 0; i < builder->weight_count; i++) {
        const char *name = TD_ITEMS(&builder->members, td_member)[i].file.name;
        rank_name parsed;
        if (!parse_rank_name(&parsed, name)) {
            unnumbered++;
            continue;
        }
        if (parts && parsed.parts != parts)
            td_model_builder_fail(builder, TD_INVALID_MODEL,
                                  "%s is numbered unlike the files before it; remove the files of "
                                  "any other save from the folder",
                                  name);
        seen[parsed.rank] |= HAS_RANK;
        seen[parsed.part] |= HAS_PART;
        ranks = td_max(ranks, parsed.rank);
        parts = parsed.parts;
    }
    for (uint64_t n = 1; n <= td_max(ranks, parts); n++) {
        if (n <= ranks && !(seen[n] & HAS_RANK))
            td_model_builder_fail(builder, TD_INVALID_MODEL,
                                  "shard-%05" PRIu64 "-model-*.safetensors is missing; " UNFINISHED,
                                  n);
        if (n <= parts && !(seen[n] & HAS_PART))
            td_model_builder_fail(
                builder, TD_INVALID_MODEL,
                "shard-*-model-%05" PRIu64 "-of-*.safetensors is missing; " UNFINISHED, n);
    }
    if (ranks + unnumbered < 2)
        td_model_builder_fail(builder, TD_INVALID_MODEL,
                              "the folder has only one rank's part of a distributed checkpoint "
                              "(DCP), and nothing says that its tensors are whole; add the other "
                              "ranks' files or, if there are none, consolidate it with torch");
    td_model_builder_warn(builder,
                          "its files state neither the number of ranks nor the whole shapes, so it "
                          "is whole only if %" PRIu64 " ranks saved it",
                          ranks + unnumbered);
}

static bool may_hold_pieces(const td_dirent *entry)
{
    return !entry->leads_to_directory && td_ends_with(entry->file.name, ".safetensors");
}

/* *table is NULL if the entry is not a file that can be opened. */
static td_status read_entry(const td_table **table, td_scan *scan, const td_dirent *entry,
                            td_error *err)
{
    td_known_file *known = NULL;
    if (entry->type == TD_ENTRY_FILE)
        TD_TRY(td_scan_read(&known, scan, &entry->file, NULL, err));
    *table = known ? known->table : NULL;
    return TD_OK;
}

td_status td_find_rank_safetensors(const char **name, td_model_builder *builder, td_scan *scan,
                                   td_place *place, bool *claimed, td_error *err)
{
    td_folder *folder = &place->folder;
    const td_table *table = NULL;
    *name = NULL;
    for (size_t i = 0; i < folder->count && !*name; i++) {
        const td_dirent *entry = &folder->entries[i];
        if (claimed[i] || !may_hold_pieces(entry) || !is_wanted(place, entry))
            continue;
        TD_TRY(read_entry(&table, scan, entry, err));
        *name = table && table->holds_pieces ? entry->file.name : NULL;
    }
    if (!*name)
        return TD_OK;

    td_model_builder_init(builder, place->prefix, *name);
    builder->is_distributed = true;
    for (size_t i = 0; i < folder->count; i++) {
        const td_dirent *entry = &folder->entries[i];
        bool is_numbered = parse_rank_name(&(rank_name){0}, entry->file.name);
        if (is_numbered && td_temporary_file_target(entry->file.name).data)
            td_model_builder_fail(builder, TD_INVALID_MODEL,
                                  "%s is still being copied; let that finish, or delete it",
                                  entry->file.name);
        if (claimed[i] || !may_hold_pieces(entry))
            continue;
        /* A file that cannot be read may be the last rank's, whose loss would leave no gap. */
        TD_TRY(read_entry(&table, scan, entry, err));
        if (!is_numbered && table && table->code == TD_OK && !table->holds_pieces)
            continue;
        claimed[i] = true;
        TD_TRY(td_scan_add_weights(scan, builder, folder, entry->file.name, err));
    }
    check_numbers(builder);
    return TD_OK;
}
