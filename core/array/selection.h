/* Which elements of a tensor a client wants. */
#pragma once

#include "core/array/walk.h"
#include "core/formats/table.h"

/* The parameters as text; `data` is NULL for one that is absent. */
typedef struct td_selector {
    td_text slice, rows, shard, axis;
} td_selector;

typedef struct td_selection {
    uint64_t *shape;
    size_t ndim;
    uint64_t elements;
    td_walk walk; /* simplified, in elements of the tensor's storage */
} td_selection;

/* The selection's arrays come from the arena. */
td_status td_select(td_selection *selection, const td_tensor *tensor, const td_selector *selector,
                    td_arena *arena, td_error *err);
