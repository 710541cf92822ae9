/* plan=llama. It cuts an attention or MLP block if it knows every tensor in it, keeps whole a block
 * of which it knows none, and refuses where equal parts would look right and be wrong. */
#pragma once

#include "core/export/heads.h"
#include "core/export/rank.h"

typedef struct td_llama_plan {
    const td_tensor_set *set;
    const td_rank *rank;
    bool dequantizes; /* quantized weights arrive as their real values */
    td_heads heads;
} td_llama_plan;

/* Reads the heads, given the fields before them. */
td_status td_llama_plan_init(td_llama_plan *plan, const td_context *context, td_error *err);
td_status td_llama_plan_cut(td_cut *cut, const td_llama_plan *plan, const td_entry *tensor,
                            td_error *err);
