/* Holds a model back, with TD_MODEL_CHANGED, while its files are being written or replaced. */
#pragma once

#include "core/catalog/model_builder.h"
#include "core/catalog/watch.h"

/* Starts tracking each file, and holds the model back if a writer has any of its weights open. */
td_status td_hold_if_written(td_model_builder *builder, td_watch *watch, td_error *err);

/* Holds it back if some of its shards have been replaced and the others may follow. `previous` had
 * its id in the last scan, or is NULL. */
td_status td_hold_if_mixed(td_model_builder *builder, td_model *previous, const td_file *directory,
                           td_error *err);
