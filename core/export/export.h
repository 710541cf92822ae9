/* A tensor set as one file: which tensors, in which types, cut how, and in which container. */
#pragma once

#include "core/export/container.h"
#include "core/export/rank.h"

/* The parameters as terminated text; `data` is NULL for one that is absent. */
typedef struct td_export_params {
    td_text format, dtype, match, shard, plan;
    const char *const *splits;
    size_t split_count;
    td_dtype compute_dtype; /* what dtype=compute means */
} td_export_params;

/* It is the key of a kept plan, so hash_description in export.c must cover every field. */
typedef struct td_export {
    const td_container *container;
    const char *glob;         /* or NULL */
    td_dtype reals, integers; /* TD_DTYPE_UNKNOWN: as stored */
    td_rank rank;
} td_export;

/* Checks all that does not depend on a model. The export borrows from the params and the arena. */
td_status td_export_parse(td_export *export, const td_export_params *params, td_arena *arena,
                          td_error *err);

/* Whether it needs the real values of quantized weights, and so a dequantized set. */
static inline bool td_export_dequantizes(const td_export *export)
{
    return export->reals != TD_DTYPE_UNKNOWN;
}

typedef struct td_export_plan {
    td_view *view;
    char tag[TD_TAG_DIGITS + 1];
} td_export_plan;

/* The kept plan. A failure names the first tensor that stands in the way. */
td_status td_export_get(const td_export_plan **plan, const td_context *context,
                        const td_tensor_set *set, const td_export *export, td_error *err);
