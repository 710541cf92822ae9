/* One tensor-parallel rank of a model: along which axis each tensor is cut. */
#pragma once

#include "core/array/selection.h"

/* How one tensor is divided among the ranks. Zeroed means that each gets all of it. */
typedef struct td_cut {
    bool is_cut;
    int64_t axis;
} td_cut;

typedef struct td_split {
    const char *glob;
    td_cut cut;
} td_split;

typedef struct td_rank {
    td_shard shard; /* zeroed for the whole model */
    td_split *splits;
    size_t split_count;
    bool follows_llama;
} td_rank;

/* Checks the syntax of shard=, plan= and each split=. */
td_status td_rank_parse(td_rank *rank, td_text shard, td_text plan, const char *const *splits,
                        size_t split_count, td_arena *arena, td_error *err);
void td_rank_hash(td_hash *hash, const td_rank *rank);
/* The first that matches this terminated name, or NULL. */
const td_split *td_rank_find_split(const td_rank *rank, td_text name);
