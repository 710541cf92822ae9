/* Which elements of an array a client wants. */
#pragma once

#include "core/array/nodes.h"

/* One item of a slice, as in NumPy. */
typedef struct td_subscript {
    enum { TD_SUBSCRIPT_INDEX, TD_SUBSCRIPT_RANGE, TD_SUBSCRIPT_ELLIPSIS } kind;
    int64_t start, stop, step;
} td_subscript;

/* One of several equal parts. */
typedef struct td_shard {
    uint64_t part, parts;
} td_shard;

/* Negative indices and axes count from the end. Zeroed means everything. */
typedef struct td_selection {
    enum { TD_SELECT_ALL, TD_SELECT_SLICE, TD_SELECT_ROWS, TD_SELECT_SHARD } kind;
    const td_subscript *subscripts;
    const int64_t *rows;
    size_t count; /* of either list */
    td_shard shard;
    int64_t axis; /* that the shard cuts */
} td_selection;

/* ---- Parsing. The lists come from the arena. ---- */

td_status td_parse_slice(td_selection *selection, td_text text, td_arena *arena, td_error *err);
td_status td_parse_rows(td_selection *selection, td_text text, td_arena *arena, td_error *err);
/* `axis.data` is NULL for the default. */
td_status td_parse_shard(td_selection *selection, td_text text, td_text axis, td_error *err);
/* "3/8". False unless there is at least one part; the part itself may be out of bounds. */
bool td_parse_fraction(td_shard *shard, td_text text);

/* ---- Applying ---- */

/* The result of a selection, as the arguments of a td_gather that is still to be made. */
typedef struct td_region {
    const td_array *input; /* the array, or its own input if two gathers can be merged */
    td_walk walk;          /* simplified, and in elements */
    uint64_t *shape;
    size_t ndim;
    /* The same selection for an array that can slice itself; or NULL, as for a list of rows. */
    td_axis_range *ranges;
} td_region;

td_status td_select(td_region *region, const td_array *array, const td_selection *selection,
                    td_arena *arena, td_error *err);
