/* A model being put together from files. What is wrong with the model is recorded in the draft and
 * becomes an error entry; only a shortage of memory fails a call. */
#pragma once

#include "core/model/model.h"

typedef struct td_draft {
    const char *id, *format;
    const td_table *index; /* settles which shard a tensor comes from; or NULL */
    const char *scale_file;
    td_buffer members, warnings;
    size_t weight_count;
    td_history history; /* whose model is borrowed */
    td_error fault;
    td_arena arena;
} td_draft;

/* Starts a draft whose id is prefix + name. */
void td_draft_init(td_draft *draft, const char *prefix, const char *name);
void td_draft_free(td_draft *draft);

/* Weights come first, then a table's external data in the order of its externals, then the rest. */
void td_draft_add_weights(td_draft *draft, const td_file *file, td_table *table);
void td_draft_add_data(td_draft *draft, const td_file *file);
/* Does nothing if a file of that name is listed already. */
void td_draft_add_file(td_draft *draft, const td_file *file);
TD_PRINTF(2, 3) void td_draft_warn(td_draft *draft, const char *format, ...);
/* The first fault is the one that is listed. */
TD_PRINTF(3, 4) void td_draft_fail(td_draft *draft, td_status code, const char *format, ...);
/* Fails with the reason why the table of the file `name` could not be read. */
void td_draft_blame(td_draft *draft, const char *name, const td_table *table);

/* Makes the model, or returns a new reference to `previous` if that is the same. Frees the draft.
 */
td_status td_draft_finish(td_model **model, td_draft *draft, td_model *previous,
                          bool portable_revision, td_error *err);
