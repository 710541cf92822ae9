/* One tensor-parallel rank of a model: along which axis each tensor is cut. */
#pragma once

#include "core/base/arena.h"
#include "core/formats/table.h"

typedef struct td_split {
    const char *glob;
    const char *axis; /* as axis= takes it; NULL keeps the tensor whole */
} td_split;

typedef struct td_rank {
    td_text shard; /* "R/N"; `data` is NULL for the whole model */
    uint64_t parts;
    td_split *splits;
    size_t split_count;
    bool follows_llama;
} td_rank;

/* Checks the syntax of shard=, plan= and each split=. The rank borrows `shard`. */
td_status td_rank_parse(td_rank *rank, td_text shard, td_text plan, const char *const *splits,
                        size_t split_count, td_arena *arena, td_error *err);
/* The first that matches, or NULL. */
const td_split *td_rank_find_split(const td_rank *rank, const td_tensor *tensor);
