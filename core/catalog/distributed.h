/* Finds the files of a distributed checkpoint among a folder's entries. */
#pragma once

#include "core/catalog/place.h"

/* Each of these starts the builder and sets *name to the model's entry file, or else to NULL if the
 * folder has no such checkpoint. They mark its entries in `claimed`. The builder must be freed even
 * after a failure. */
typedef td_status td_find_checkpoint_fn(const char **name, td_model_builder *builder, td_scan *scan,
                                        td_place *place, bool *claimed, td_error *err);

/* .metadata and *.distcp */
td_find_checkpoint_fn td_find_distcp;
/* Safetensors that each hold a rank's pieces. */
td_find_checkpoint_fn td_find_rank_safetensors;
