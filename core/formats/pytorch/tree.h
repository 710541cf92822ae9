/* Walks a saved object, and names what it holds by the keys that lead there, joined with ".". */
#pragma once

#include "core/formats/pytorch/pickle.h"

/* A tensor, as the call that would rebuild it. */
typedef struct td_rebuild {
    const char *function; /* such as "tensor_v2", after "_rebuild_"; NULL for a bare storage */
    td_py arguments;      /* or that storage */
} td_rebuild;

typedef struct td_tree {
    /* Either may be NULL. A name's data is NULL for the root. A walk learns which containers hold
     * no tensor, so on_plain is given those whole only by a second walk. */
    td_status (*on_tensor)(struct td_tree *tree, td_text name, td_rebuild tensor, td_error *err);
    td_status (*on_plain)(struct td_tree *tree, td_text name, td_py value, td_error *err);
    void *context;
    size_t numpy_arrays;

    td_buffer name;
    size_t keys, depth, objects_entered;
    size_t side_attributes_entered; /* those of a module that its state_dict leaves out */
    uint64_t tensors, steps, max_steps;
} td_tree;

/* Names start with `prefix` and a dot, unless it is NULL. */
td_status td_tree_walk(td_tree *tree, const td_pickles *pickles, const char *prefix, td_py root,
                       td_error *err);
/* Counts one visit, and fails past the limit: with shared containers, a small pickle can describe a
 * tree of any size. */
td_status td_tree_step(td_tree *tree, td_error *err);

/* Appends a dict's key as text. One that has no short spelling becomes "#" and its position. */
void td_append_key(td_buffer *out, td_py key, size_t position);
