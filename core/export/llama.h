/* plan=llama. It cuts an attention or MLP block if it knows every tensor in it, keeps whole a block
 * of which it knows none, and refuses where equal parts would look right and be wrong. */
#pragma once

#include "core/export/heads.h"
#include "core/export/rank.h"

typedef struct td_llama_plan {
    const td_model *model;
    const td_tensor *tensors; /* the model's, as stored or as decoded */
    size_t count;
    const td_rank *rank;
    bool decodes; /* quantized weights arrive as their real values */
    td_heads heads;
} td_llama_plan;

/* Reads the heads, given the fields before them. */
td_status td_llama_plan_init(td_llama_plan *plan, td_error *err);
/* *axis is as in td_split. */
td_status td_llama_plan_axis(const char **axis, const td_llama_plan *plan, const td_tensor *tensor,
                             td_error *err);
