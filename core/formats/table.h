/* A table is all that indexing learns from one file. It is immutable and reference-counted, and is
 * kept across rescans while the file's stamp holds. */
#pragma once

#include <stdatomic.h>

#include "core/base/arena.h"
#include "core/base/file.h"
#include "core/base/hash.h"
#include "core/base/text.h"
#include "kernels/dtype.h"

/* Leaves room to multiply by the size of any element. */
#define TD_MAX_ELEMENTS (INT64_MAX / 32)

/* Fields that few tensors need, kept apart so that td_tensor stays small. */
typedef struct td_tensor_extra {
    const char *dtype_name;      /* of a type that is not in the dtype table */
    const uint64_t *strides;     /* NULL for row-major order */
    const td_importer *importer; /* which reads a staged or packed tensor */
    const void *detail;
    size_t detail_size;
    uint64_t file_bytes;          /* its length in the file */
    uint64_t storage_bytes;       /* its length once decoded, which the strides stay within */
    const struct td_tile *tiling; /* of a model's tensor that is in several pieces; else NULL */
    uint64_t param_id;
    uint64_t serial; /* never used twice in a process: the key of a staged copy */
} td_tensor_extra;

typedef struct td_tensor {
    const char *name; /* UTF-8; terminated, but may hold a NUL */
    const uint64_t *shape;
    const td_tensor_extra *extra; /* or NULL */
    uint64_t offset;
    uint64_t bytes; /* laid out in row-major order */
    uint16_t name_length;
    uint16_t file; /* in a table, 0 or 1 + an index into externals; in a model, one into files */
    uint8_t dtype; /* td_dtype */
    uint8_t ndim;
    uint8_t flags; /* TD_TENSOR_* */
} td_tensor;

/* A part of a tensor, as one rank of a distributed checkpoint saved it. */
typedef struct td_piece {
    td_tensor part;        /* under the tensor's name. Its offset is that of its record, if any */
    const uint64_t *start; /* the index of its first element in the tensor */
    const uint64_t *whole; /* the tensor's shape; NULL if the file does not state it */
    uint64_t record_bytes; /* 0 if it has no record: see piece.h */
    /* Where its values lie in row-major order. Any reader may set it; 0 until then. */
    _Atomic uint64_t data_offset;
} td_piece;

/* Another file that a table refers to. */
typedef struct td_external {
    const char *path;
    uint64_t bytes_needed;
} td_external;

/* In a shard index, where one tensor is said to be; in a manifest, one layer. */
typedef struct td_placement {
    const char *name;
    uint16_t name_length, external;
} td_placement;

typedef struct td_table {
    atomic_uint references;
    td_file file;
    const td_importer *importer; /* NULL when the file is no model */
    td_status code;
    const char *message; /* why it cannot be read, unless code is TD_OK */
    uint8_t header_digest[TD_HASH_BYTES];
    uint64_t header_memory; /* about what it takes to read the header again, for its metadata */

    td_tensor *tensors; /* by name */
    size_t tensor_count;
    td_external *externals;
    size_t external_count;
    td_placement *placements; /* by name */
    size_t placement_count;
    td_piece *pieces; /* by name, if they are its own tensors */
    size_t piece_count;
    bool holds_pieces; /* so it is no model by itself */
    const char **warnings;
    size_t warning_count;

    const char *declared_architecture; /* from the metadata, saved to avoid a second read */
    uint32_t version, alignment;       /* 0 where the format has none */
    uint32_t split_index, split_count;
    uint64_t split_tensors;
    td_arena arena;
} td_table;

/* An empty one, with its own copy of the file's names. */
td_status td_table_new(td_table **table, const td_file *file, td_error *err);
td_table *td_table_ref(td_table *table);
void td_table_unref(td_table *table);

static inline td_text td_tensor_name(const td_tensor *tensor)
{
    return (td_text){tensor->name, tensor->name_length};
}

/* For qsort and bsearch. */
int td_tensor_order(const void *a, const void *b);
int td_placement_order(const void *left, const void *right);

/* In a sorted array, the index of the first tensor whose name is not less than `name`. */
size_t td_tensors_seek(const td_tensor *tensors, size_t count, td_text name);
/* The one of that name; or NULL. */
const td_tensor *td_tensors_find(const td_tensor *tensors, size_t count, td_text name);

/* "a.b." for "a.b.c.", and "" for "a.". */
td_text td_parent_module(td_text module);

uint64_t td_tensor_elements(const td_tensor *tensor);
const char *td_tensor_dtype_name(const td_tensor *tensor);
/* Rebuilds the spec that the importer reported. The tensor must have an `extra`. */
td_tensor_spec td_tensor_spec_of(const td_tensor *tensor);
/* Whether the file holds exactly the tensor's bytes at its offset. */
bool td_tensor_is_extent(const td_tensor *tensor);
