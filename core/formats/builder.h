/* Collects what an importer reports into a table, and is the one place that validates it. Its
 * public half is in tensord_plugin.h. */
#pragma once

#include <jansson.h>

#include "core/formats/table.h"

struct td_builder {
    td_table *table;
    td_buffer tensors, externals, placements, pieces, warnings, scratch;
    json_t *external_numbers; /* path -> index into externals */
    uint64_t data_start;
    uint64_t model_end; /* in the file, if the importer knows it and the tensors do not show it */
    bool overlap_forbidden;
    /* Set for GGUF, whose forks reuse type numbers for other block sizes, and which states no
     * tensor's length. */
    bool may_have_foreign_blocks;
    /* Set for PyTorch, whose packed tensors may have strides. Its read_values then counts the
     * elements of the storage, and it checks that the strides stay within that. */
    bool may_stride_packed;
    td_error first_error; /* from td_builder_add, in case the importer ignores it */
};

/* The tensor that was added last; NULL before the first. */
static inline const td_tensor *td_builder_last(const td_builder *builder)
{
    size_t count = TD_ITEM_COUNT(&builder->tensors, td_tensor);
    return count ? &TD_ITEMS(&builder->tensors, td_tensor)[count - 1] : NULL;
}

/* Gives the last tensor, which has no strides, a shape whose rows need not be whole blocks. One
 * with another number of elements is ignored, with a warning. */
td_status td_builder_reshape(td_builder *builder, const uint64_t *shape, size_t ndim,
                             td_error *err);

/* For shard indexes: the tensor `name` lies in `file`. */
td_status td_builder_place(td_builder *builder, td_text name, const char *file, td_error *err);

/* The file must have at least this many bytes. */
td_status td_builder_need(td_builder *builder, const char *file, uint64_t bytes, td_error *err);
/* A piece, in a record of another file. */
td_status td_builder_add_piece(td_builder *builder, const td_tensor_spec *part,
                               const uint64_t *start, const uint64_t *whole, uint64_t record_bytes,
                               td_error *err);
/* This file's tensor `name` is a piece with this start. If one is, all must be. */
td_status td_builder_mark_piece(td_builder *builder, td_text name, const uint64_t *start,
                                size_t ndim, td_error *err);

/* Checks the whole and moves it into the table. */
td_status td_builder_finish(td_builder *builder, td_error *err);
void td_builder_free(td_builder *builder);
