#include "core/catalog/model_builder.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/model/pieces.h"

enum { MAX_WARNINGS = 32, MAX_DTYPE_NAMES = TD_DTYPE_COUNT + 32 };

void td_model_builder_init(td_model_builder *builder, const char *prefix, const char *name)
{
    *builder = (td_model_builder){0};
    const char *id = td_arena_printf(&builder->arena, "%s%s", prefix, name);
    builder->id = id ? id : "";
}

void td_model_builder_free(td_model_builder *builder)
{
    td_buffer_free(&builder->members);
    td_buffer_free(&builder->warnings);
    td_arena_free(&builder->arena);
}

void td_model_builder_warn(td_model_builder *builder, const char *format, ...)
{
    if (TD_ITEM_COUNT(&builder->warnings, const char *) == MAX_WARNINGS)
        return;
    char text[sizeof builder->error.message];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    const char *warning = td_arena_printf(&builder->arena, "%s", text);
    td_buffer_append(&builder->warnings, &warning, sizeof warning);
}

void td_model_builder_fail(td_model_builder *builder, td_status code, const char *format, ...)
{
    if (builder->error.code != TD_OK)
        return;
    va_list args;
    va_start(args, format);
    vsnprintf(builder->error.message, sizeof builder->error.message, format, args);
    va_end(args);
    builder->error.code = code;
}

void td_model_builder_fail_table(td_model_builder *builder, const char *name, const td_table *table)
{
    /* A file that changed while it was read is still being written. */
    td_status code = table->code == TD_STALE_FILE ? TD_INVALID_MODEL : table->code;
    td_model_builder_fail(builder, code, "%s: %s", name, table->message);
}

static void add_member(td_model_builder *builder, const td_file *file, td_table *table)
{
    if (TD_ITEM_COUNT(&builder->members, td_member) == TD_MAX_FILES) {
        builder->error.code = td_fail_limit(&builder->error, "files in a model", TD_MAX_FILES);
        return;
    }
    td_member member = {td_file_copy(&builder->arena, file), table};
    if (!builder->arena.failed)
        td_buffer_append(&builder->members, &member, sizeof member);
}

static void fail_as_piece(td_model_builder *builder, const char *name)
{
    td_error cause;
    td_status code = td_fail_dcp(&cause);
    td_model_builder_fail(builder, code, "%s: %s", name, cause.message);
}

void td_model_builder_add_weights(td_model_builder *builder, const td_file *file, td_table *table)
{
    const char *format = table->importer ? table->importer->format : NULL;
    if (!builder->format)
        builder->format = format;

    if (table->code != TD_OK)
        td_model_builder_fail_table(builder, file->name, table);
    else if (!format)
        td_model_builder_fail(builder, TD_INVALID_MODEL,
                              "%s is in no format that tensord reads; download it again",
                              file->name);
    else if (strcmp(format, builder->format) != 0)
        td_model_builder_fail(builder, TD_INVALID_MODEL,
                              "%s is %s, but the other shards are %s; download "
                              "them again",
                              file->name, format, builder->format);
    else if (table->holds_pieces && !builder->is_distributed)
        fail_as_piece(builder, file->name);
    else if (!table->holds_pieces && builder->is_distributed)
        td_model_builder_fail(builder, TD_INVALID_MODEL,
                              "%s does not say where its pieces belong, as the other ranks' files "
                              "do; save the checkpoint again",
                              file->name);
    for (size_t i = 0; i < table->warning_count; i++)
        td_model_builder_warn(builder, "%s: %s", file->name, table->warnings[i]);
    add_member(builder, file, table);
    builder->weight_count = TD_ITEM_COUNT(&builder->members, td_member);
}

void td_model_builder_add_data(td_model_builder *builder, const td_file *file)
{
    add_member(builder, file, NULL);
    builder->weight_count = TD_ITEM_COUNT(&builder->members, td_member);
}

void td_model_builder_add_new_file(td_model_builder *builder, const td_file *file)
{
    add_member(builder, file, NULL);
}

void td_model_builder_add_file(td_model_builder *builder, const td_file *file)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&builder->members, td_member); i++)
        if (strcmp(TD_ITEMS(&builder->members, td_member)[i].file.name, file->name) == 0)
            return;
    add_member(builder, file, NULL);
}

/* ---- Joining the tables of shards, and checking that they belong together ---- */

static const td_member *members_of(const td_model_builder *builder)
{
    return TD_ITEMS(&builder->members, td_member);
}

/* The members that have tables: they come first. */
static size_t count_shards(const td_model_builder *builder)
{
    size_t count = 0;
    while (count < TD_ITEM_COUNT(&builder->members, td_member) && members_of(builder)[count].table)
        count++;
    return count;
}

static void check_parts(td_model_builder *builder, size_t shards, size_t tensors)
{
    for (size_t i = 0; i < shards; i++) {
        const td_table *part = members_of(builder)[i].table;
        const char *name = members_of(builder)[i].file.name;
        if (shards > 1 && part->external_count)
            td_model_builder_fail(builder, TD_INVALID_MODEL,
                                  "%s keeps its data in other files, which a shard cannot", name);
        if (!part->split_count)
            continue;
        if (part->split_count != shards || part->split_index != i)
            td_model_builder_fail(
                builder, TD_INVALID_MODEL,
                "%s is part %" PRIu32 " of %" PRIu32 " of a split model, but was found as "
                "part %zu of %zu; name the parts NAME-00001-of-%05" PRIu32 " and so on",
                name, part->split_index + 1, part->split_count, i + 1, shards, part->split_count);
        else if (part->split_tensors && part->split_tensors != tensors)
            td_model_builder_fail(builder, TD_INVALID_MODEL,
                                  "%s says that the parts hold %" PRIu64
                                  " tensors, but they hold %zu; they "
                                  "are of different models, so download them again",
                                  name, part->split_tensors, tensors);
    }
}

/* Whether the index says that this tensor lies in the shard where it was found. */
static bool is_placed_there(const td_tensor *tensor, const td_model_builder *builder)
{
    const td_table *index = builder->index;
    td_placement key = {tensor->name, tensor->name_length, 0};
    const td_placement *placement = index ? bsearch(&key, index->placements, index->placement_count,
                                                    sizeof key, td_placement_order)
                                          : NULL;
    return placement && strcmp(index->externals[placement->external].path,
                               members_of(builder)[tensor->file].file.name) == 0;
}

/* Keeps one tensor of each name, and returns how many are left. */
static size_t drop_duplicates(td_tensor *tensors, size_t count, td_model_builder *builder)
{
    size_t kept = 0;
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && !td_tensor_order(&tensors[first], &tensors[end]);)
            end++;
        size_t chosen = first;
        while (end - first > 1 && chosen < end && !is_placed_there(&tensors[chosen], builder))
            chosen++;
        if (chosen == end) {
            td_model_builder_fail(
                builder, TD_INVALID_MODEL,
                "tensor '%.200s' is in both %s and %s, and no index says which counts; "
                "remove the stray shard, or download them again",
                tensors[first].name, members_of(builder)[tensors[first].file].file.name,
                members_of(builder)[tensors[first + 1].file].file.name);
            return 0;
        }
        if (end - first > 1)
            td_model_builder_warn(
                builder, "tensor '%.200s' is in several shards; the index's choice is served",
                tensors[first].name);
        tensors[kept++] = tensors[chosen];
    }
    return kept;
}

static void compare_with_index(const td_model *model, td_model_builder *builder)
{
    const char *example = NULL;
    size_t absent = 0;
    for (size_t i = 0; builder->index && i < builder->index->placement_count; i++) {
        const td_placement *placement = &builder->index->placements[i];
        if (!td_model_tensor(model, (td_text){placement->name, placement->name_length}) &&
            !absent++)
            example = placement->name;
    }
    if (absent)
        td_model_builder_fail(
            builder, TD_INVALID_MODEL,
            "no shard holds %zu of the tensors that the index names, such as '%.200s'; "
            "fetch the shards that go with this index, or correct it",
            absent, example);
}

static void join_tables(td_model *model, td_model_builder *builder, size_t shards, size_t count)
{
    td_tensor *tensors = td_arena_alloc(&builder->arena, count * sizeof *tensors), *next = tensors;
    if (!tensors)
        return;
    for (size_t i = 0; i < shards; i++) {
        const td_table *table = members_of(builder)[i].table;
        for (size_t t = 0; t < table->tensor_count; t++, next++) {
            *next = table->tensors[t];
            next->file = (uint16_t)i;
        }
    }
    qsort(tensors, count, sizeof *tensors, td_tensor_order);
    model->tensors = tensors;
    model->tensor_count = drop_duplicates(tensors, count, builder);
}

static void merge_shards(td_model *model, td_model_builder *builder)
{
    size_t shards = count_shards(builder), count = 0;
    if (!shards)
        return;
    for (size_t i = 0; i < shards; i++)
        count += members_of(builder)[i].table->tensor_count;
    check_parts(builder, shards, count);

    const td_table *first = members_of(builder)[0].table;
    model->version = first->version;
    model->alignment = first->alignment;
    if (shards > 1) {
        join_tables(model, builder, shards, count);
    } else { /* a single table's file indexes are already the model's, so it is not copied */
        model->tensors = first->tensors;
        model->tensor_count = count;
    }
    if (builder->error.code == TD_OK)
        compare_with_index(model, builder);
}

/* This reads from the data files, so it can fail as reading a table can. */
static void join_pieces(td_model *model, td_model_builder *builder)
{
    td_error cause;
    td_status code =
        td_join_pieces(model, members_of(builder), builder->weight_count, &builder->arena, &cause);
    bool may_pass = code == TD_IO_ERROR || code == TD_NO_MEMORY;
    if (code != TD_OK)
        td_model_builder_fail(builder, may_pass ? TD_IO_ERROR : TD_INVALID_MODEL, "%s",
                              cause.message);
}

/* ---- Finishing ---- */

static void hash_string(td_hash *hash, const char *string)
{
    td_hash_field(hash, string, strlen(string));
}

static td_status make_revision(td_model *model, const td_model_builder *builder, bool portable,
                               td_error *err)
{
    td_hash hash = td_hash_begin();
    if (builder->scale_file)
        hash_string(&hash, builder->scale_file);
    if (builder->index)
        td_hash_bytes(&hash, builder->index->header_digest, TD_HASH_BYTES);
    for (size_t i = 0; i < TD_ITEM_COUNT(&builder->members, td_member); i++)
        td_member_hash(&hash, &TD_ITEMS(&builder->members, td_member)[i], portable);
    return td_hash_end_tag(model->revision, &hash, err);
}

static td_status make_fingerprint(td_model *model, const td_model_builder *builder, td_error *err)
{
    td_hash hash = td_hash_begin();
    hash_string(&hash, model->revision);
    hash_string(&hash, builder->error.message);
    td_hash_u64(&hash, builder->history.directory);
    for (size_t i = 0; i < TD_ITEM_COUNT(&builder->members, td_member); i++) {
        const td_member *member = &TD_ITEMS(&builder->members, td_member)[i];
        hash_string(&hash, member->file.path);
        td_hash_u64(&hash, member->file.stamp.device);
        td_member_hash(&hash, member, false);
    }
    for (size_t i = 0; i < TD_ITEM_COUNT(&builder->warnings, const char *); i++)
        hash_string(&hash, TD_ITEMS(&builder->warnings, const char *)[i]);
    return td_hash_end_tag(model->fingerprint, &hash, err);
}

static int dtype_order(const void *a, const void *b)
{
    return strcmp(((const td_dtype_count *)a)->name, ((const td_dtype_count *)b)->name);
}

static void count_tensors(td_model *model, td_arena *arena)
{
    td_dtype_count counts[MAX_DTYPE_NAMES];
    size_t used = 0;
    for (size_t i = 0; i < model->tensor_count; i++) {
        const td_tensor *tensor = &model->tensors[i];
        if (!td_add_size(&model->parameters, model->parameters, td_tensor_elements(tensor)))
            model->parameters = INT64_MAX;
        if (!td_add_size(&model->bytes, model->bytes, tensor->bytes))
            model->bytes = INT64_MAX;

        const char *name = td_tensor_dtype_name(tensor);
        size_t at = 0;
        while (at < used && counts[at].name != name && strcmp(counts[at].name, name) != 0)
            at++;
        if (at == MAX_DTYPE_NAMES)
            counts[--at].name = td_dtypes[TD_DTYPE_UNKNOWN].name;
        else if (at == used)
            counts[used++] = (td_dtype_count){name, 0};
        counts[at].tensors++;
    }
    qsort(counts, used, sizeof *counts, dtype_order);
    model->dtypes = td_arena_copy(arena, counts, used * sizeof *counts);
    model->dtype_count = used;
}

static td_status fill_model(td_model *model, td_model_builder *builder, td_error *err)
{
    if (builder->error.code == TD_OK)
        (builder->is_distributed ? join_pieces : merge_shards)(model, builder);
    if (builder->error.code != TD_OK) {
        model->tensor_count = 0;
        model->message = td_arena_printf(&builder->arena, "%s", builder->error.message);
    } else if (model->tensor_count) {
        td_classify(&model->kind, model->tensors, model->tensor_count,
                    TD_ITEMS(&builder->members, td_member)->table->declared_architecture,
                    &builder->arena);
    }
    count_tensors(model, &builder->arena);
    model->members = td_arena_copy(&builder->arena, builder->members.data, builder->members.length);
    model->warnings =
        td_arena_copy(&builder->arena, builder->warnings.data, builder->warnings.length);
    if (builder->arena.failed || builder->warnings.failed)
        return td_fail_memory(err);

    model->id = builder->id;
    model->format = builder->format;
    model->scale_file = builder->scale_file;
    model->code = builder->error.code;
    model->member_count = TD_ITEM_COUNT(&builder->members, td_member);
    model->weight_count = builder->weight_count;
    model->history = builder->history;
    model->history.served = model->code != TD_OK && builder->history.served
                                ? td_model_ref(builder->history.served)
                                : NULL;
    model->warning_count = TD_ITEM_COUNT(&builder->warnings, const char *);
    for (size_t i = 0; i < model->member_count; i++)
        if (model->members[i].table)
            td_table_ref(model->members[i].table);
    model->arena = builder->arena;
    builder->arena = (td_arena){0};
    return TD_OK;
}

static td_status build(td_model **model, td_model_builder *builder, td_model *previous,
                       bool portable, td_error *err)
{
    if (!*model || builder->arena.failed || builder->members.failed || builder->warnings.failed)
        return td_fail_memory(err);
    (*model)->references = 1;
    TD_TRY(make_revision(*model, builder, portable, err));
    TD_TRY(make_fingerprint(*model, builder, err));
    bool is_retried = previous && previous->code == TD_IO_ERROR && builder->is_distributed;
    if (!previous || is_retried || strcmp(previous->fingerprint, (*model)->fingerprint) != 0)
        return fill_model(*model, builder, err);
    free(*model);
    *model = td_model_ref(previous);
    return TD_OK;
}

td_status td_model_builder_finish(td_model **model, td_model_builder *builder, td_model *previous,
                                  bool portable_revision, td_error *err)
{
    *model = calloc(1, sizeof **model);
    td_status status = build(model, builder, previous, portable_revision, err);
    td_model_builder_free(builder);
    if (status != TD_OK) {
        free(*model);
        *model = NULL;
    }
    return status;
}
