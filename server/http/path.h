/* Splits what follows /models/ into a model, a route word and a name. Ids and names both hold
 * slashes, so only the catalog can say where one ends. */
#pragma once

#include "core/catalog/snapshot.h"

typedef struct td_model_path {
    td_model *model;    /* borrowed from the snapshot */
    td_text word, name; /* decoded; `data` is NULL for a part that is absent */
} td_model_path;

typedef bool td_is_word_fn(const void *context, td_text word);

/* The split falls after an id that ends the path or that a route word follows; failing that, after
 * the longest such alias. An encoded slash never splits. `thorough` is as in td_resolve_model. */
td_status td_split_model_path(td_model_path *split, const char *encoded,
                              const td_snapshot *snapshot, bool thorough, td_is_word_fn *is_word,
                              const void *context, td_arena *arena, td_error *err);
