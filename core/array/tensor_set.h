/* A tensor set maps names to arrays: a model as it is stored, or in some other form. Everything
 * that serves or compares tensors takes a set, and does not know which form it has. */
#pragma once

#include "core/array/nodes.h"
#include "core/base/util.h"
#include "core/formats/meta.h"

/* One tensor of a set. */
typedef struct td_entry {
    td_text name;   /* terminated */
    td_dtype dtype; /* that it is served in when none is asked for */
    size_t ndim;
    const uint64_t *shape;
    /* NULL if they are simply those of `stored`. Their dtype may be wider than the entry's. */
    const td_array *values;

    const td_model *model;
    const td_tensor *stored; /* that it is made from; for a quantized weight, the codes */
    const td_weight
        *weight;      /* that it is made from; or NULL. One that is refused has no `values` */
    bool needs_dtype; /* no stored type can hold its values */
    bool is_derived;  /* they are not just those of `stored` or of `weight` */
} td_entry;

typedef struct td_tensor_set {
    const td_model *model; /* whose metadata and side files go with the tensors */
    size_t count;
    const td_entry *entries; /* by name; NULL if they are the model's own tensors */
    /* For each of the model's tensors, the entry that its name also leads to, or NULL for the
     * tensor itself. Without this list, only the entries' own names are found. */
    const td_entry *const *aliases;
    /* Or NULL. A name that no entry has is looked for here, with the prefix before it. */
    const struct td_tensor_set *outer;
    td_text prefix;
    bool is_translated; /* it, or a set that it is made from, is a GGUF as transformers saves it */
} td_tensor_set;

/* ---- Constructors. The context's arena holds the set. One that has `entries` must be a kept plan.
 * ---- */

/* The tensors as the files hold them. The codes of a quantized weight are only integers here, so a
 * conversion, or anything else that computes on values, must not use this set. */
td_status td_set_stored(const td_tensor_set **set, const td_context *context, const td_model *model,
                        td_error *err);
/* Each quantized weight is one F32 entry, with its logical name and shape, and the companions that
 * it uses up are not listed. Every stored name is still found. */
td_status td_set_dequantized(const td_tensor_set **set, const td_context *context,
                             const td_model *model, td_error *err);
/* About the most memory that making that set takes. */
uint64_t td_set_dequantized_memory(const td_model *model);
/* Whether the two sets above may differ for this name. If not, the first is cheaper. */
bool td_may_need_dequantizing(const td_model *model, td_text name);

/* Makes a kept plan's set of these td_entry, which may point into `from`. It takes over the buffer
 * and sorts it. Two entries with one name are TD_INVALID_MODEL. */
td_status td_set_derive(td_tensor_set *set, const td_tensor_set *from, td_buffer *entries,
                        td_arena *arena, td_error *err);

/* For a kept plan that is made from a set: its part of the key, and keeping the set's tensors
 * alive. A set without `entries` itself ends with its request, so a plan must not point to it. */
void td_set_hash(td_hash *hash, const td_tensor_set *set);
td_status td_set_hold(const td_tensor_set *set, td_arena *holder, td_error *err);

/* ---- Looking up ---- */

td_entry td_set_at(const td_tensor_set *set, size_t index);
/* The index of the first entry whose name is not before `name`. */
size_t td_set_seek(const td_tensor_set *set, td_text name);
/* Names the nearest matches when there is none. */
td_status td_set_find(td_entry *entry, const td_tensor_set *set, td_text name, td_error *err);

/* The metadata of all shards, or with `key.data` only that key's. It is a kept plan. */
td_status td_set_metadata(const td_meta **meta, const td_context *context, const td_tensor_set *set,
                          td_text key, td_error *err);

/* ---- Entries ---- */

/* The stored tensor as an entry of its own. */
td_entry td_entry_of(const td_model *model, const td_tensor *tensor);
/* Its values, in the dtype that holds them exactly; or NULL when out of memory. The entry must have
 * a known dtype, and its weight must not be refused. */
const td_array *td_entry_values(td_arena *arena, const td_entry *entry);
/* Gives it other values and their shape. It keeps its dtype if that is theirs or a plain float, and
 * otherwise needs one. NULL values are out of memory. */
td_status td_entry_derive(td_entry *entry, const td_array *values, td_error *err);
/* TD_NEEDS_SCALES, with the reason, for a quantized weight whose values cannot be had. */
td_status td_entry_check(const td_entry *entry, td_error *err);

static inline uint64_t td_entry_elements(const td_entry *entry)
{
    return td_shape_elements(entry->shape, entry->ndim);
}

static inline bool td_same_shape(const td_entry *a, const td_entry *b)
{
    return td_shapes_equal(a->shape, a->ndim, b->shape, b->ndim);
}
