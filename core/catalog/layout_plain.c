/* An ordinary directory. Several passes run over its entries: a distributed checkpoint and indexes
 * claim their files, numbered shards claim each other, a model claims its external data, and each
 * file that is left is a model if its content says so. */
#include <inttypes.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/catalog/distributed.h"
#include "core/catalog/side_files.h"
#include "core/formats/limits.h"
#include "core/formats/registry.h"
#include "core/model/names.h"

typedef struct scale_file {
    td_text owner; /* from td_scale_file_owner; first, because it is the sort key */
    const char *name;
} scale_file;

typedef struct grouping {
    td_scan *scan;
    td_place *place;
    td_folder *folder;
    bool *claimed;            /* for each entry: some model has dealt with it */
    const char **stale_index; /* for each entry: an outdated index of the same stem, or NULL */
    td_side_files side_files;
    td_buffer scale_files; /* scale_file, by owner */
    td_buffer models;      /* td_model * */
    td_buffer candidates;  /* td_candidate, for each of those */
    td_directory contents;
} grouping;

/* One pass's work on one entry, such as listing the model whose entry file it is. */
typedef td_status pass_fn(grouping *g, const td_dirent *entry, td_error *err);

/* ---- Listing a model ---- */

/* Whether it may be weights, and is part of no model yet. */
static bool is_unclaimed(const grouping *g, const td_dirent *entry)
{
    if (g->claimed[entry - g->folder->entries] || entry->leads_to_directory ||
        td_is_never_a_model(entry->file.name))
        return false;
    const td_known_file *known = td_section_file(g->scan->section, entry->file.path);
    return !known || !known->is_claimed;
}

/* False when the user named only other files of this directory. */
static bool is_wanted(const grouping *g, const char *name)
{
    const td_dirent *entry = td_folder_entry(g->folder, name);
    return !g->place->root->only || (entry && entry->named);
}

static void claim(grouping *g, const char *name)
{
    const td_dirent *entry = td_folder_entry(g->folder, name);
    if (entry)
        g->claimed[entry - g->folder->entries] = true;
}

static td_status add_weights(grouping *g, td_model_builder *builder, const char *name,
                             td_error *err)
{
    claim(g, name);
    return td_scan_add_weights(g->scan, builder, g->folder, name, err);
}

static void add_side_file(td_model_builder *builder, const td_dirent *entry)
{
    if (entry->type == TD_ENTRY_FILE)
        td_model_builder_add_file(builder, &entry->file);
    else if (entry->type == TD_ENTRY_UNUSABLE)
        td_model_builder_warn(builder, "%s %s", entry->file.name, entry->problem);
}

static bool is_in_run_folder(const td_place *place)
{
    return place->parent && (td_is_run_folder(place->self.name) || is_in_run_folder(place->parent));
}

/* Experiment trackers also write a config.yaml, with a run's private settings. */
static bool is_private(const grouping *g, const td_dirent *entry, bool has_weights)
{
    return strcmp(entry->file.name, "config.yaml") == 0 &&
           (!has_weights || is_in_run_folder(g->place));
}

static void add_side_files(const grouping *g, td_model_builder *builder)
{
    const td_buffer *list = &g->side_files.of_models;
    for (size_t i = 0; i < TD_ITEM_COUNT(list, td_dirent); i++)
        if (!is_private(g, &TD_ITEMS(list, td_dirent)[i], true))
            add_side_file(builder, &TD_ITEMS(list, td_dirent)[i]);
    if (g->side_files.fault.code != TD_OK)
        td_model_builder_warn(builder, "some of its files may not be listed: %s",
                              g->side_files.fault.message);
}

static int owner_order(const void *a, const void *b)
{
    return td_text_compare(*(const td_text *)a, *(const td_text *)b);
}

static td_status find_scale_files(grouping *g, td_error *err)
{
    for (size_t i = 0; i < g->folder->count; i++) {
        const td_dirent *e = &g->folder->entries[i];
        scale_file file = {td_scale_file_owner(e->file.name), e->file.name};
        if (file.owner.data && !e->leads_to_directory)
            td_buffer_append(&g->scale_files, &file, sizeof file);
    }
    td_buffer_sort(&g->scale_files, sizeof(scale_file), owner_order);
    return td_buffer_check(&g->scale_files, err);
}

static void note_scale_file(const grouping *g, td_model_builder *builder, const char *name)
{
    size_t count = TD_ITEM_COUNT(&g->scale_files, scale_file);
    for (td_text start = {name, 0}; count && name[start.length]; start.length++) {
        if (start.length && !strchr("._-", name[start.length]))
            continue;
        const scale_file *found =
            bsearch(&start, g->scale_files.data, count, sizeof *found, owner_order);
        if (found && strcmp(found->name, name) != 0)
            builder->scale_file = td_arena_printf(&builder->arena, "%s", found->name);
    }
}

/* Completes and lists the model of the entry file `name`, unless filling it failed. Frees the
 * builder. */
static td_status list_model(grouping *g, td_model_builder *builder, const char *name,
                            td_status filled, td_error *err)
{
    td_arena *arena = &g->folder->arena;
    const char *stem = td_model_stem(arena, name);
    const char *alias = stem ? td_arena_printf(arena, "%s%s", g->place->prefix, stem) : NULL;
    if (filled != TD_OK || !alias) {
        td_model_builder_free(builder);
        return filled != TD_OK ? filled : td_fail_memory(err);
    }
    add_side_files(g, builder);
    note_scale_file(g, builder, name);

    /* Exact names, since a pattern would give each model in a folder the configs of all. */
    static const char *const own_configs[] = {"_config.json", ".config.json", ".onnx.json",
                                              ".yaml"};
    for (size_t i = 0; i < TD_COUNT(own_configs); i++) {
        const char *config = td_arena_printf(arena, "%s%s", stem, own_configs[i]);
        if (config && td_folder_entry(g->folder, config))
            add_side_file(builder, td_folder_entry(g->folder, config));
    }

    /* If the index cannot be read, any file beside it may be only one of its shards. */
    bool hides_shards = builder->index && builder->index->code != TD_OK;
    bool is_distributed = builder->is_distributed;
    td_model *model;
    TD_TRY(td_scan_list(&model, g->scan, g->place, builder, err));
    if (!model)
        return TD_OK;
    if (stem[0])
        td_scan_alias(g->scan, g->place, model, alias);
    /* A distributed checkpoint yields to consolidated weights, but not to a trainer's state. */
    td_candidate made;
    made.preference =
        is_distributed ? TD_NOT_MAIN - 1 : td_main_weights_preference(name, stem, model->format);
    made.has_weights = td_index_extension(name) ? model->weight_count > 0 || hides_shards
                                                : model->format || td_importer_by_name(name);
    td_buffer_append(&g->candidates, &made, sizeof made);
    td_buffer_append(&g->models, &model, sizeof(td_model *));
    return g->models.failed || g->candidates.failed ? td_fail_memory(err) : TD_OK;
}

/* ---- Numbered shards ---- */

static bool has_shard(grouping *g, const td_shard_name *set, uint64_t number)
{
    const char *name = td_shard_sibling(&g->folder->arena, set, number);
    return name && td_folder_entry(g->folder, name);
}

/* Most sets count from 1. Some count from 0, and those up to either N or N - 1. */
static uint64_t first_number(grouping *g, const td_shard_name *set)
{
    return has_shard(g, set, 0) ? 0 : 1;
}

static td_status add_shard_set(grouping *g, td_model_builder *builder, const td_shard_name *set,
                               td_error *err)
{
    uint64_t first = first_number(g, set), last = set->count;
    if (first == 0 && !has_shard(g, set, last)) {
        td_model_builder_warn(builder,
                              "its shards count from 0 and no index lists them; if there is also a "
                              "shard %" PRIu64 ", it is missing",
                              last);
        last--;
    }
    for (uint64_t number = first; number <= last; number++) {
        const char *name = td_shard_sibling(&g->folder->arena, set, number);
        TD_TRY(name ? add_weights(g, builder, name, err) : td_fail_memory(err));
    }
    return TD_OK;
}

static td_status list_shard_set(grouping *g, const td_dirent *entry, td_error *err)
{
    td_shard_name set;
    if (!td_parse_shard_name(&set, entry->file.name) || !is_wanted(g, entry->file.name) ||
        !is_unclaimed(g, entry))
        return TD_OK;

    const char *first = td_shard_sibling(&g->folder->arena, &set, first_number(g, &set));
    if (!first)
        return td_fail_memory(err);
    td_model_builder builder;
    td_model_builder_init(&builder, g->place->prefix, first);
    td_status status = add_shard_set(g, &builder, &set, err);
    if (status != TD_OK || builder.format)
        return list_model(g, &builder, first, status, err);
    td_model_builder_free(&builder); /* numbered files of some other kind */
    return TD_OK;
}

/* ---- Indexes ---- */

/* The weights that an index stands for once none of its own shards is left: a set or a single file
 * with its stem and extension. */
static const td_dirent *find_successor(grouping *g, const char *index_name)
{
    const char *stem = td_model_stem(&g->folder->arena, index_name);
    for (size_t i = 0; stem && i < g->folder->count; i++) {
        const td_dirent *entry = &g->folder->entries[i];
        if (!td_ends_with(entry->file.name, td_index_extension(index_name)) ||
            !is_unclaimed(g, entry))
            continue;
        const char *its_stem = td_model_stem(&g->folder->arena, entry->file.name);
        if (its_stem && strcmp(its_stem, stem) == 0)
            return entry;
    }
    return NULL;
}

static td_status count_present(size_t *present, grouping *g, const td_table *index, td_error *err)
{
    *present = 0;
    for (size_t i = 0; i < index->external_count; i++) {
        td_dirent shard;
        TD_TRY(td_folder_find_file(&shard, g->folder, index->externals[i].path, err));
        *present += shard.type != TD_ENTRY_ABSENT;
    }
    return TD_OK;
}

static bool index_is_wanted(const grouping *g, const td_table *index, const td_dirent *successor)
{
    bool wanted = is_wanted(g, td_base_name(index->file.name));
    for (size_t i = 0; i < index->external_count; i++)
        wanted |= is_wanted(g, index->externals[i].path);
    td_shard_name set, other;
    if (wanted || !successor || !td_parse_shard_name(&set, successor->file.name))
        return wanted;
    for (const td_dirent *e = g->folder->entries; e < g->folder->entries + g->folder->count; e++)
        wanted |= e->named && td_parse_shard_name(&other, e->file.name) &&
                  td_same_shard_set(&set, &other);
    return wanted;
}

static td_status fill_from_index(grouping *g, td_model_builder *builder, const td_known_file *known,
                                 const td_dirent *successor, td_error *err)
{
    const td_table *index = known->table;
    const td_file file = {index->file.name, known->path, index->file.stamp};
    td_shard_name set;
    if (index->code != TD_OK)
        td_model_builder_fail_table(builder, index->file.name, index);
    if (successor && td_parse_shard_name(&set, successor->file.name)) {
        if (index->code == TD_OK)
            td_model_builder_warn(builder,
                                  "%s is stale: none of the shards that it names exists, so those "
                                  "beside it are served",
                                  index->file.name);
        TD_TRY(add_shard_set(g, builder, &set, err));
    } else {
        builder->index = index;
        for (size_t i = 0; i < index->external_count; i++)
            TD_TRY(add_weights(g, builder, index->externals[i].path, err));
    }
    td_model_builder_add_file(builder, &file);
    return TD_OK;
}

static td_status list_index(grouping *g, const td_dirent *entry, td_error *err)
{
    const char *name = entry->file.name;
    if (!td_index_extension(name) || entry->leads_to_directory)
        return TD_OK;
    claim(g, name);
    if (entry->type != TD_ENTRY_FILE)
        return is_wanted(g, name)
                   ? td_scan_list_unusable(g->scan, g->place, name, entry->problem, err)
                   : TD_OK;

    td_known_file *known;
    size_t present;
    TD_TRY(td_scan_read(&known, g->scan, &entry->file, &td_shard_index_importer, err));
    TD_TRY(count_present(&present, g, known->table, err));
    const td_dirent *successor = present ? NULL : find_successor(g, name);
    td_shard_name set;
    if (successor && known->table->code == TD_OK &&
        !td_parse_shard_name(&set, successor->file.name)) {
        g->stale_index[successor - g->folder->entries] = name;
        return TD_OK;
    }
    if (!index_is_wanted(g, known->table, successor))
        return TD_OK;

    td_model_builder builder;
    td_model_builder_init(&builder, g->place->prefix, name);
    return list_model(g, &builder, name, fill_from_index(g, &builder, known, successor, err), err);
}

/* ---- Models of one file, with any external data that it names ---- */

static td_status add_external_data(grouping *g, td_model_builder *builder, const td_table *table,
                                   td_error *err)
{
    for (size_t i = 0; i < table->external_count; i++) {
        const td_external *external = &table->externals[i];
        td_dirent data;
        TD_TRY(td_folder_find_file(&data, g->folder, external->path, err));
        if (data.type != TD_ENTRY_FILE) {
            claim(g, external->path);
            td_model_builder_fail(builder, TD_INVALID_MODEL, "its data file %.400s %s",
                                  external->path, data.problem);
            continue;
        }
        /* Data that is a sound model by itself, such as a safetensors file, stays listed. */
        td_known_file *known;
        TD_TRY(td_scan_read(&known, g->scan, &data.file, NULL, err));
        if (!known->table->tensor_count)
            known->is_claimed = true;

        td_error cause;
        if (data.file.stamp.size < external->bytes_needed) {
            td_status code =
                td_fail_truncated(&cause, data.file.stamp.size, external->bytes_needed);
            td_model_builder_fail(builder, code, "%.400s: %.500s", external->path, cause.message);
        }
        td_model_builder_add_data(builder, &data.file);
    }
    return TD_OK;
}

static td_status list_single(grouping *g, const td_dirent *entry, bool needs_externals,
                             td_error *err)
{
    const char *name = entry->file.name;
    if (!is_wanted(g, name) || !is_unclaimed(g, entry))
        return TD_OK;
    td_known_file *known = NULL;
    if (entry->type == TD_ENTRY_FILE)
        TD_TRY(td_scan_read(&known, g->scan, &entry->file, NULL, err));
    if (!(known ? known->table->importer : td_importer_by_name(name)) ||
        (needs_externals && !(known && known->table->external_count)))
        return TD_OK;

    td_model_builder builder;
    td_model_builder_init(&builder, g->place->prefix, name);
    const char *stale_index = g->stale_index[entry - g->folder->entries];
    if (stale_index)
        td_model_builder_warn(&builder, "%s is stale: none of the shards that it names exists",
                              stale_index);
    td_status status = add_weights(g, &builder, name, err);
    if (status == TD_OK && known && builder.members.length)
        status = add_external_data(g, &builder, known->table, err);
    return list_model(g, &builder, name, status, err);
}

static td_status list_single_with_externals(grouping *g, const td_dirent *entry, td_error *err)
{
    return list_single(g, entry, true, err);
}

static td_status list_other_single(grouping *g, const td_dirent *entry, td_error *err)
{
    return list_single(g, entry, false, err);
}

/* ---- Distributed checkpoints ---- */

static td_status list_checkpoint(grouping *g, td_find_checkpoint_fn *find, td_error *err)
{
    const char *name;
    td_model_builder builder = {0};
    td_status status = find(&name, &builder, g->scan, g->place, g->claimed, err);
    if (status == TD_OK && name)
        return list_model(g, &builder, name, status, err);
    td_model_builder_free(&builder);
    return status;
}

/* ---- The directory ---- */

static void choose_main_weights(grouping *g)
{
    td_directory *contents = &g->contents;
    const td_place *place = g->place;
    size_t first = td_directory_find_main(contents, 0);
    contents->main = first < contents->model_count ? contents->models[first] : NULL;
    if (place->root->only || !contents->model_count)
        return;
    contents->aliases[0] = td_arena_printf(&g->scan->section->arena, "%s", place->alias);
    contents->aliases[1] = td_scan_short_alias(g->scan, place, place->alias);
    for (size_t i = first; i < contents->model_count; i = td_directory_find_main(contents, i + 1))
        td_scan_alias(g->scan, place, contents->models[i], place->alias);
}

static void add_to_holder(const grouping *g, td_model_builder *builder, const td_buffer *list,
                          bool has_weights)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(list, td_dirent); i++) {
        const td_dirent *entry = &TD_ITEMS(list, td_dirent)[i];
        if (entry->type == TD_ENTRY_FILE && !is_private(g, entry, has_weights))
            td_model_builder_add_new_file(builder, &entry->file);
    }
}

static td_status hold_side_files(grouping *g, bool has_weights, td_error *err)
{
    td_model_builder builder;
    td_model_builder_init(&builder, g->place->prefix, "");
    builder.error = g->side_files.fault;
    if (!has_weights)
        add_to_holder(g, &builder, &g->side_files.of_models, false);
    add_to_holder(g, &builder, &g->side_files.of_repo, has_weights);
    if (td_scan_track(g->scan, &builder, err) != TD_OK) {
        td_model_builder_free(&builder);
        return err->code;
    }
    TD_TRY(td_model_builder_finish(&g->contents.side_files, &builder, NULL,
                                   g->scan->options.portable_revisions, err));
    td_finding found = {TD_FOUND_SIDE_FILES, .model = g->contents.side_files};
    return td_section_add(g->scan->section, found) ? TD_OK : td_fail_memory(err);
}

static td_status record(grouping *g, td_error *err)
{
    if (g->scan->section->is_stale) /* a file is deferred, and the second walk comes back */
        return TD_OK;
    td_arena *arena = &g->scan->section->arena;
    g->contents.model_count = TD_ITEM_COUNT(&g->candidates, td_candidate);
    g->contents.models = td_arena_copy(arena, g->models.data, g->models.length);
    g->contents.candidates = td_arena_copy(arena, g->candidates.data, g->candidates.length);
    TD_TRY(td_arena_check(arena, err));
    choose_main_weights(g);

    bool has_sound = false;
    for (size_t i = 0; i < g->contents.model_count; i++)
        has_sound |= g->contents.models[i]->code == TD_OK;
    bool has_unlisted =
        g->side_files.of_repo.length || (!has_sound && g->side_files.of_models.length);
    if ((has_unlisted && !g->place->root->only) || g->side_files.fault.code != TD_OK)
        TD_TRY(hold_side_files(g, has_sound, err));
    return td_scan_record(g->scan, g->place, &g->contents, err);
}

/* What else a Hugging Face cache holds: data sets, Spaces, and blobs that its snapshots link to. */
static bool is_other_cache_folder(const td_folder *folder, const char *name)
{
    if (strcmp(name, "blobs") != 0)
        return td_starts_with(name, "datasets--") || td_starts_with(name, "spaces--");
    for (size_t i = 0; i < folder->count; i++)
        if (td_starts_with(folder->entries[i].file.name, "models--"))
            return true;
    return false;
}

static td_status descend(grouping *g, const td_dirent *entry, td_error *err)
{
    const char *name = entry->file.name;
    if (g->place->root->only || g->claimed[entry - g->folder->entries] ||
        strcmp(name, "lost+found") == 0 || is_other_cache_folder(g->folder, name) ||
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

static td_status run_pass(grouping *g, pass_fn *pass, td_error *err)
{
    for (size_t i = 0; i < g->folder->count; i++)
        TD_TRY(pass(g, &g->folder->entries[i], err));
    return TD_OK;
}

static td_status list_all(grouping *g, td_error *err)
{
    TD_TRY(find_scale_files(g, err));
    TD_TRY(td_side_files_find(&g->side_files, g->folder, g->place->self.name, err));
    TD_TRY(list_checkpoint(g, td_find_distcp, err));
    TD_TRY(run_pass(g, list_index, err));
    TD_TRY(list_checkpoint(g, td_find_rank_safetensors, err));
    TD_TRY(run_pass(g, list_shard_set, err));
    TD_TRY(run_pass(g, list_single_with_externals, err));
    TD_TRY(run_pass(g, list_other_single, err));
    return run_pass(g, descend, err);
}

static td_status visit(td_scan *scan, td_place *place, td_error *err)
{
    td_folder *folder = &place->folder;
    grouping g = {.scan = scan, .place = place, .folder = folder};
    g.claimed = td_arena_alloc(&folder->arena, folder->count * sizeof *g.claimed);
    g.stale_index = td_arena_alloc(&folder->arena, folder->count * sizeof *g.stale_index);
    td_status status = td_arena_check(&folder->arena, err);
    if (status == TD_OK)
        status = list_all(&g, err);
    if (status == TD_OK)
        status = record(&g, err);
    td_side_files_free(&g.side_files);
    td_buffer_free(&g.models);
    td_buffer_free(&g.scale_files);
    td_buffer_free(&g.candidates);
    return status == TD_OK ? td_arena_check(&folder->arena, err) : status;
}

const td_layout td_layout_plain = {.claims = NULL, .visit = visit};
