/* Puts a model together from its files. What is wrong with the model is recorded here and becomes
 * an error entry. A call fails only when memory runs out. */
#pragma once

#include "core/model/model.h"

typedef struct td_model_builder {
    const char *id, *format;
    const td_table *index; /* says which shard a tensor comes from; or NULL */
    const char *scale_file;
    bool is_distributed; /* its tables hold pieces */
    td_buffer members, warnings;
    size_t weight_count;
    td_history history; /* history.served is borrowed */
    td_error error;
    td_arena arena;
} td_model_builder;

/* The model's id is prefix + name. */
void td_model_builder_init(td_model_builder *builder, const char *prefix, const char *name);
void td_model_builder_free(td_model_builder *builder);

/* Weights come first, then a table's external data in the order of its externals, then the rest. */
void td_model_builder_add_weights(td_model_builder *builder, const td_file *file, td_table *table);
void td_model_builder_add_data(td_model_builder *builder, const td_file *file);
/* For one that is not listed yet. */
void td_model_builder_add_new_file(td_model_builder *builder, const td_file *file);
/* Does nothing if a file of that name is listed already. */
void td_model_builder_add_file(td_model_builder *builder, const td_file *file);
TD_PRINTF(2, 3) void td_model_builder_warn(td_model_builder *builder, const char *format, ...);
/* The first error is the one that is listed. */
TD_PRINTF(3, 4)
void td_model_builder_fail(td_model_builder *builder, td_status code, const char *format, ...);
/* Fails with the reason why the table of the file `name` could not be read. */
void td_model_builder_fail_table(td_model_builder *builder, const char *name,
                                 const td_table *table);

/* Makes the model, or returns a new reference to `previous` if it would be the same. Frees the
 * builder, even when it fails. */
td_status td_model_builder_finish(td_model **model, td_model_builder *builder, td_model *previous,
                                  bool portable_revision, td_error *err);
