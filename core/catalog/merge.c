/* Joins the tables of a model's shards into one, and checks that they belong together. */
#include <inttypes.h>
#include <stdlib.h>

#include "core/catalog/draft.h"

static const td_member *members_of(const td_draft *draft)
{
    return TD_ITEMS(&draft->members, td_member);
}

/* The members that have tables: they come first. */
static size_t count_shards(const td_draft *draft)
{
    size_t count = 0;
    while (count < TD_ITEM_COUNT(&draft->members, td_member) && members_of(draft)[count].table)
        count++;
    return count;
}

static void check_parts(td_draft *draft, size_t shards, size_t tensors)
{
    for (size_t i = 0; i < shards; i++) {
        const td_table *part = members_of(draft)[i].table;
        const char *name = members_of(draft)[i].file.name;
        if (shards > 1 && part->external_count)
            td_draft_fail(draft, TD_INVALID_MODEL,
                          "%s keeps its data in other files, which a shard cannot", name);
        if (!part->split_count)
            continue;
        if (part->split_count != shards || part->split_index != i)
            td_draft_fail(
                draft, TD_INVALID_MODEL,
                "%s is part %" PRIu32 " of %" PRIu32 " of a split model, but was found as "
                "part %zu of %zu; name the parts NAME-00001-of-%05" PRIu32 " and so on",
                name, part->split_index + 1, part->split_count, i + 1, shards, part->split_count);
        else if (part->split_tensors && part->split_tensors != tensors)
            td_draft_fail(draft, TD_INVALID_MODEL,
                          "%s says that the parts hold %" PRIu64
                          " tensors, but they hold %zu; they "
                          "are of different models, so download them again",
                          name, part->split_tensors, tensors);
    }
}

/* Whether the index says that this tensor lies in the shard where it was found. */
static bool is_placed_there(const td_tensor *tensor, const td_draft *draft)
{
    const td_table *index = draft->index;
    td_placement key = {tensor->name, tensor->name_length, 0};
    const td_placement *placement = index ? bsearch(&key, index->placements, index->placement_count,
                                                    sizeof key, td_placement_order)
                                          : NULL;
    return placement && strcmp(index->externals[placement->external].path,
                               members_of(draft)[tensor->file].file.name) == 0;
}

/* Keeps one tensor of each name, and returns how many are left. */
static size_t settle_duplicates(td_tensor *tensors, size_t count, td_draft *draft)
{
    size_t kept = 0;
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && !td_tensor_order(&tensors[first], &tensors[end]);)
            end++;
        size_t chosen = first;
        while (end - first > 1 && chosen < end && !is_placed_there(&tensors[chosen], draft))
            chosen++;
        if (chosen == end) {
            td_draft_fail(draft, TD_INVALID_MODEL,
                          "tensor '%.200s' is in both %s and %s, and no index says which counts; "
                          "remove the stray shard, or download them again",
                          tensors[first].name, members_of(draft)[tensors[first].file].file.name,
                          members_of(draft)[tensors[first + 1].file].file.name);
            return 0;
        }
        if (end - first > 1)
            td_draft_warn(draft,
                          "tensor '%.200s' is in several shards; the index's choice is served",
                          tensors[first].name);
        tensors[kept++] = tensors[chosen];
    }
    return kept;
}

static void compare_with_index(const td_model *model, td_draft *draft)
{
    const char *example = NULL;
    size_t absent = 0;
    for (size_t i = 0; draft->index && i < draft->index->placement_count; i++) {
        const td_placement *placement = &draft->index->placements[i];
        if (!td_model_tensor(model, (td_text){placement->name, placement->name_length}) &&
            !absent++)
            example = placement->name;
    }
    if (absent)
        td_draft_fail(draft, TD_INVALID_MODEL,
                      "no shard holds %zu of the tensors that the index names, such as '%.200s'; "
                      "fetch the shards that go with this index, or correct it",
                      absent, example);
}

static void join_tables(td_model *model, td_draft *draft, size_t shards, size_t count)
{
    td_tensor *tensors = td_arena_alloc(&draft->arena, count * sizeof *tensors), *next = tensors;
    if (!tensors)
        return;
    for (size_t i = 0; i < shards; i++) {
        const td_table *table = members_of(draft)[i].table;
        for (size_t t = 0; t < table->tensor_count; t++, next++) {
            *next = table->tensors[t];
            next->file = (uint16_t)i;
        }
    }
    qsort(tensors, count, sizeof *tensors, td_tensor_order);
    model->tensors = tensors;
    model->tensor_count = settle_duplicates(tensors, count, draft);
}

void td_draft_merge(td_model *model, td_draft *draft)
{
    size_t shards = count_shards(draft), count = 0;
    if (!shards)
        return;
    for (size_t i = 0; i < shards; i++)
        count += members_of(draft)[i].table->tensor_count;
    check_parts(draft, shards, count);

    const td_table *first = members_of(draft)[0].table;
    model->version = first->version;
    model->alignment = first->alignment;
    if (shards > 1) {
        join_tables(model, draft, shards, count);
    } else { /* a lone table numbers its files as the model does, and so is shared */
        model->tensors = first->tensors;
        model->tensor_count = count;
    }
    if (draft->fault.code == TD_OK)
        compare_with_index(model, draft);
}
