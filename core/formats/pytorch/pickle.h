/* Reads Python pickles into a graph of plain values. Nothing is imported or called: a call becomes
 * an object that records the callable, the arguments and whatever is then put into it. */
#pragma once

#include "core/base/arena.h"
#include "core/formats/cursor.h"

typedef enum td_py_kind {
    TD_PY_NONE,
    TD_PY_BOOL,
    TD_PY_INT,
    TD_PY_FLOAT, /* or an integer that is too large for 64 bits */
    TD_PY_TEXT,
    TD_PY_BYTES,
    TD_PY_GLOBAL, /* the text "module.name" */
    /* These have a node: */
    TD_PY_LIST, /* or a tuple, a set or a torch.Size */
    TD_PY_DICT,
    TD_PY_OBJECT,
    TD_PY_PERSISTENT, /* a reference to something outside the pickle; its items are the id's */
} td_py_kind;

typedef struct td_py {
    td_py_kind kind;
    uint32_t length; /* of text or bytes */
    union {
        int64_t integer;
        double real;
        const char *text; /* terminated */
        struct td_py_node *node;
    };
} td_py;

typedef struct td_py_run {
    td_py *values;
    uint32_t count, capacity;
} td_py_run;

/* Nodes may be shared, and may hold themselves. */
typedef struct td_py_node {
    td_py_run items;
    td_py_run pairs;                      /* keys and values alternate */
    bool entered, walked, has_no_tensors; /* for td_tree_walk */
    td_py callable, arguments, state;     /* of an object; a tuple ends before them */
} td_py_node;

/* Owns the values of any number of pickles. Zeroed means empty. */
typedef struct td_pickles {
    td_arena arena;
    uint64_t arena_bytes, opcodes;
    td_buffer persistent_ids; /* td_py: every TD_PY_PERSISTENT so far */
} td_pickles;

/* Reads one pickle of protocol 1 to 5, and leaves the cursor after it. */
td_status td_pickle_read(td_py *root, td_pickles *pickles, td_cursor *in, td_error *err);
void td_pickles_free(td_pickles *pickles);

static inline bool td_py_has_node(td_py value)
{
    return value.kind >= TD_PY_LIST;
}

static inline bool td_py_has_text(td_py value)
{
    return value.kind >= TD_PY_TEXT && value.kind <= TD_PY_GLOBAL;
}

/* These accept a value of any kind, and return an empty result if it has no such part. */

static inline td_text td_py_text(td_py value)
{
    return td_py_has_text(value) ? (td_text){value.text, value.length} : (td_text){"", 0};
}

static inline size_t td_py_count(td_py list)
{
    return td_py_has_node(list) ? list.node->items.count : 0;
}

static inline td_py td_py_item(td_py list, size_t index)
{
    return index < td_py_count(list) ? list.node->items.values[index] : (td_py){.kind = TD_PY_NONE};
}

static inline td_py_run td_py_pairs(td_py dict)
{
    return td_py_has_node(dict) ? dict.node->pairs : (td_py_run){0};
}

/* The name of the function or class that makes an object. */
static inline const char *td_py_maker(td_py object)
{
    return object.kind == TD_PY_OBJECT ? td_py_text(object.node->callable).data : "";
}

static inline td_py td_py_argument(td_py object, size_t index)
{
    return td_py_item(
        object.kind == TD_PY_OBJECT ? object.node->arguments : (td_py){.kind = TD_PY_NONE}, index);
}
