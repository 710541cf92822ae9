/* A model as one file: which tensors, in which types, cut how, and in which container. */
#pragma once

#include "core/export/container.h"
#include "core/export/rank.h"

/* The parameters as terminated text; `data` is NULL for one that is absent. */
typedef struct td_export_params {
    td_text format, dtype, match, shard, plan;
    const char *const *splits;
    size_t split_count;
    td_dtype compute_dtype; /* what dtype=compute means */
    td_device device;
} td_export_params;

typedef struct td_export {
    const td_container *container;
    const char *glob;         /* or NULL */
    td_dtype reals, integers; /* TD_DTYPE_UNKNOWN: as stored */
    td_device device;
    td_rank rank;
    /* For one shard of a set: these tensors, each with its own type for `reals`; or NULL. */
    const td_tensor *tensors;
    const td_dtype *types;
    size_t count;
    struct json_t *metadata; /* an object of strings to write in place of the model's; or NULL */
} td_export;

/* Checks all that does not depend on a model. The export borrows from the params and the arena. */
td_status td_export_parse(td_export *export, const td_export_params *params, td_arena *arena,
                          td_error *err);
/* Fills an empty view of the model, or names the first tensor that stands in the way. */
td_status td_export_plan(td_view *view, td_model *model, const td_export *export, td_error *err);
