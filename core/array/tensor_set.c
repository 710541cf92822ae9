#include "core/array/tensor_set.h"

#include <stdlib.h>

#include "core/array/weights.h"
#include "core/base/nearest.h"
#include "core/model/side_json.h"
#include "core/quant/schemes.h"

td_entry td_entry_of(const td_model *model, const td_tensor *tensor)
{
    return (td_entry){td_tensor_name(tensor), tensor->dtype,  tensor->ndim,
                      tensor->shape,          .model = model, tensor};
}

const td_array *td_entry_values(td_arena *arena, const td_entry *entry)
{
    if (entry->values)
        return entry->values;
    return entry->stored->flags & TD_TENSOR_PACKED
               ? td_stored_values(arena, entry->model, entry->stored)
               : td_stored(arena, entry->model, entry->stored);
}

td_status td_entry_derive(td_entry *entry, const td_array *values, td_error *err)
{
    if (!values)
        return td_fail_memory(err);
    bool is_plain_float =
        td_dtype_is_real(entry->dtype) && td_target_of(entry->dtype) != TD_TARGET_COUNT;
    if (entry->dtype != values->dtype && !is_plain_float) {
        entry->dtype = values->dtype;
        entry->needs_dtype = true;
    }
    entry->values = values;
    entry->shape = values->shape;
    entry->ndim = values->ndim;
    entry->is_derived = true;
    return TD_OK;
}

td_status td_entry_check(const td_entry *entry, td_error *err)
{
    return entry->weight ? td_weight_check(entry->weight, entry->model, err) : TD_OK;
}

/* ---- Looking up ---- */

td_entry td_set_at(const td_tensor_set *set, size_t index)
{
    return set->entries ? set->entries[index]
                        : td_entry_of(set->model, &set->model->tensors[index]);
}

static bool name_at(td_text *name, const void *set, size_t index)
{
    *name = td_set_at(set, index).name;
    return true;
}

size_t td_set_seek(const td_tensor_set *set, td_text name)
{
    return td_names_seek(name_at, set, set->count, name);
}

/* By its own name, or by the logical one of a packed weight. */
static const td_tensor *find_stored(const td_model *model, td_text name)
{
    const td_tensor *tensor = td_model_tensor(model, name);
    return tensor ? tensor : td_packed_as(model, name);
}

td_status td_set_find(td_entry *entry, const td_tensor_set *set, td_text name, td_error *err)
{
    const td_model *model = set->model;
    const td_tensor *stored = set->aliases ? find_stored(model, name) : NULL;
    if (stored) {
        const td_entry *alias = set->aliases[stored - model->tensors];
        *entry = alias ? *alias : td_entry_of(model, stored);
        return TD_OK;
    }
    size_t at = td_set_seek(set, name);
    if (at < set->count && td_text_compare((*entry = td_set_at(set, at)).name, name) == 0)
        return TD_OK;
    char whole[TD_MAX_NAME_BYTES];
    if (set->outer && name.length && set->prefix.length + name.length <= sizeof whole) {
        size_t length = set->prefix.length;
        memcpy(mempcpy(whole, set->prefix.data, length), name.data, name.length);
        if (td_set_find(entry, set->outer, (td_text){whole, length + name.length}, err) == TD_OK) {
            length = td_min(length, entry->name.length);
            entry->name = (td_text){entry->name.data + length, entry->name.length - length};
            return TD_OK;
        }
    }

    td_tensor_set own = {model, .count = model->tensor_count};
    const td_tensor_set *suggested = set->aliases ? &own : set;
    td_nearest nearest = {.wanted = name, .max_count = TD_MAX_NEAREST};
    td_nearest_search(&nearest, name_at, suggested, suggested->count);
    return td_fail(err, TD_TENSOR_NOT_FOUND, "no tensor is named '%.*s'%s", TD_SHOW(name),
                   nearest.count ? td_nearest_hint(&nearest) : "; the tensors route lists them");
}

void td_set_hash(td_hash *hash, const td_tensor_set *set)
{
    td_hash_u64(hash, set->entries ? (uintptr_t)set : (uintptr_t)set->model);
}

td_status td_set_hold(const td_tensor_set *set, td_arena *holder, td_error *err)
{
    return set->entries ? td_cache_hold(set, holder, err) : td_model_hold(set->model, holder, err);
}

static int entry_order(const void *a, const void *b)
{
    return td_text_compare(((const td_entry *)a)->name, ((const td_entry *)b)->name);
}

td_status td_set_derive(td_tensor_set *set, const td_tensor_set *from, td_buffer *entries,
                        td_arena *arena, td_error *err)
{
    td_buffer_extend(entries, 0); /* so that even no entries have an address */
    TD_TRY(td_arena_adopt(arena, entries, err));
    td_buffer_sort(entries, sizeof(td_entry), entry_order);
    *set = (td_tensor_set){from->model, TD_ITEM_COUNT(entries, td_entry),
                           .entries = TD_ITEMS(entries, td_entry),
                           .is_translated = from->is_translated};
    for (size_t i = 1; i < set->count; i++)
        if (entry_order(&set->entries[i - 1], &set->entries[i]) == 0)
            return td_fail(err, TD_INVALID_MODEL, "two of its tensors would be named '%.*s'",
                           TD_SHOW(set->entries[i].name));
    return td_set_hold(from, arena, err);
}

/* ---- As stored ---- */

td_status td_set_stored(const td_tensor_set **set, const td_context *context, const td_model *model,
                        td_error *err)
{
    td_tensor_set stored = {model, .count = model->tensor_count};
    *set = td_arena_copy(context->arena, &stored, sizeof stored);
    return *set ? td_model_hold(model, context->arena, err) : td_fail_memory(err);
}

/* ---- Dequantized ---- */

bool td_may_need_dequantizing(const td_model *model, td_text name)
{
    const td_tensor *stored = find_stored(model, name);
    return stored && td_may_be_quantized(model, stored);
}

static const td_array *weight_values(const td_context *context, const td_model *model,
                                     const td_tensor *codes, const td_weight *weight)
{
    td_arena *arena = context->arena;
    if (!weight->has_own_values)
        return td_dequantize(arena, model, weight);
    return td_scale_parts(context, td_stored(arena, model, codes),
                          td_stored(arena, model, weight->companions[0]));
}

static td_entry entry_for(const td_context *context, const td_model *model, const td_tensor *tensor,
                          const td_weight *weight)
{
    if (weight && !weight->refusal)
        return (td_entry){weight->name,
                          TD_F32,
                          weight->ndim,
                          weight->shape,
                          weight_values(context, model, tensor, weight),
                          model,
                          tensor,
                          weight,
                          .needs_dtype = true};
    td_entry entry = td_entry_of(model, tensor);
    entry.weight = weight;
    return entry;
}

static td_status make_dequantized(void *plan, const td_context *context, const void *what,
                                  td_error *err)
{
    const td_model *model = what;
    td_tensor_set *set = plan;
    td_arena *arena = context->arena;
    const td_role *roles;
    *set = (td_tensor_set){model, .count = model->tensor_count};
    TD_TRY(td_model_hold(model, arena, err));
    TD_TRY(td_find_weights(&roles, model, arena, err));
    if (!roles)
        return TD_OK;

    size_t count = 0;
    for (size_t i = 0; i < model->tensor_count; i++)
        count += !roles[i].is_used_up;
    td_entry *entries = td_arena_alloc(arena, count * sizeof *entries), *next = entries;
    const td_entry **aliases = td_arena_alloc(arena, model->tensor_count * sizeof(td_entry *));
    TD_TRY(td_arena_check(arena, err));
    for (size_t i = 0; i < model->tensor_count; i++)
        if (!roles[i].is_used_up)
            *next++ = entry_for(context, model, &model->tensors[i], roles[i].weight);
    qsort(entries, count, sizeof *entries, entry_order);
    for (size_t i = 0; i < count; i++)
        aliases[entries[i].stored - model->tensors] = &entries[i];
    *set = (td_tensor_set){model, count, entries, .aliases = aliases};
    return TD_OK;
}

static void hash_model(td_hash *hash, const void *model)
{
    td_hash_u64(hash, (uintptr_t)model);
}

uint64_t td_set_dequantized_memory(const td_model *model)
{
    enum { BYTES_FOR_A_WEIGHT = sizeof(td_weight) + 512 }; /* with its arrays */
    uint64_t weights = 0;
    for (size_t i = 0; i < model->tensor_count; i++)
        weights += td_may_be_quantized(model, &model->tensors[i]);
    if (!weights)
        return 0;
    return weights * BYTES_FOR_A_WEIGHT + model->tensor_count * 2 * sizeof(td_entry) +
           td_side_json_memory(model) + td_model_meta_memory(model);
}

static uint64_t dequantized_memory(const void *model)
{
    return td_set_dequantized_memory(model);
}

td_status td_set_dequantized(const td_tensor_set **set, const td_context *context,
                             const td_model *model, td_error *err)
{
    static const td_plan_kind kind = {sizeof **set, hash_model, dequantized_memory,
                                      make_dequantized};
    const void *plan;
    TD_TRY(td_plan_get(&plan, context, &kind, model, err));
    *set = plan;
    return TD_OK;
}

/* ---- Metadata ---- */

typedef struct metadata_query {
    const td_model *model;
    td_text key;
} metadata_query;

static void hash_metadata_query(td_hash *hash, const void *what)
{
    const metadata_query *query = what;
    hash_model(hash, query->model);
    if (query->key.data)
        td_hash_field(hash, query->key.data, query->key.length);
}

static uint64_t metadata_memory(const void *what)
{
    return td_model_meta_memory(((const metadata_query *)what)->model);
}

static void free_metadata(void *meta)
{
    td_meta_free(meta);
}

static td_status read_metadata(void *plan, const td_context *context, const void *what,
                               td_error *err)
{
    const metadata_query *query = what;
    td_meta *meta = plan;
    td_text key = query->key;
    if (key.data)
        meta->only_key = (td_text){td_arena_text(context->arena, key.data, key.length), key.length};
    TD_TRY(td_arena_check(context->arena, err));
    TD_TRY(td_model_hold(query->model, context->arena, err));
    TD_TRY(td_arena_defer(context->arena, free_metadata, meta, err));
    TD_TRY(td_model_read_meta(meta, query->model, err));
    context->arena->bytes += td_meta_memory(meta);
    return TD_OK;
}

td_status td_set_metadata(const td_meta **meta, const td_context *context, const td_tensor_set *set,
                          td_text key, td_error *err)
{
    static const td_plan_kind kind = {sizeof **meta, hash_metadata_query, metadata_memory,
                                      read_metadata};
    const void *plan;
    TD_TRY(td_plan_get(&plan, context, &kind, &(metadata_query){set->model, key}, err));
    *meta = plan;
    return TD_OK;
}
