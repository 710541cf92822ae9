/* A model: some files, and their tensors as one table. Immutable and reference-counted. It holds no
 * open file. */
#pragma once

#include "core/arch/kind.h"
#include "core/formats/table.h"

typedef struct td_member {
    td_file file;    /* named relative to the entry file's directory */
    td_table *table; /* NULL for an index, a side file or external data */
} td_member;

/* Hashes its name and what tells its versions apart. A portable hash is the same for a copy. */
void td_member_hash(td_hash *hash, const td_member *member, bool portable);

typedef struct td_dtype_count {
    const char *name;
    size_t tensors;
} td_dtype_count;

/* What the next scan needs to detect that shards are being replaced one by one. */
typedef struct td_history {
    uint64_t directory;      /* its inode */
    struct td_model *served; /* in a broken model, a reference to its last sound version; or NULL */
    uint64_t changed_ms;     /* when a shard last changed, if it is held back for that; else 0 */
    bool is_edited;          /* some scan has seen one of its files change in this directory */
} td_history;

typedef struct td_model {
    atomic_uint references;
    const char *id;
    const char *format; /* NULL for a broken entry whose format is not known */
    td_status code;
    const char *message; /* why it cannot be read, unless code is TD_OK */
    char revision[TD_TAG_DIGITS + 1];
    char fingerprint[TD_TAG_DIGITS + 1]; /* equal when a rescan would build the same model */

    td_member *members;                /* weights first */
    size_t member_count, weight_count; /* the second counts shards and external data */
    const td_tensor *tensors;          /* by name */
    size_t tensor_count;
    const td_piece *pieces; /* of a distributed checkpoint */
    size_t piece_count;
    td_dtype_count *dtypes;
    size_t dtype_count;
    const char *scale_file; /* beside it, and named as if it held its scales; or NULL */
    const char **warnings;
    size_t warning_count;
    uint64_t parameters, bytes;
    td_kind kind;
    uint32_t version, alignment; /* 0 where the format has none */
    td_history history;
    td_arena arena;
} td_model;

td_model *td_model_ref(td_model *model);
void td_model_unref(td_model *model);

/* Keeps the model alive as long as the arena. */
td_status td_model_hold(const td_model *model, td_arena *holder, td_error *err);

/* The position of the first tensor whose name is not before `name`. */
size_t td_model_seek(const td_model *model, td_text name);
/* NULL when there is none. */
const td_tensor *td_model_tensor(const td_model *model, td_text name);
const td_file *td_model_file(const td_model *model, td_text name);

/* Names the nearest matches when it fails. */
td_status td_model_find_file(const td_file **file, const td_model *model, td_text name,
                             td_error *err);

/* td_meta_read for all its shards; the first that has a key gives its value. */
td_status td_model_read_meta(td_meta *meta, const td_model *model, td_error *err);
/* An estimate of the peak memory of reading the metadata. */
uint64_t td_model_meta_memory(const td_model *model);

/* Fails with TD_STALE_FILE when any of its files has changed since it was indexed. */
td_status td_model_verify(const td_model *model, td_error *err);

static inline bool td_model_is_gguf(const td_model *model)
{
    return model->format && strcmp(model->format, "gguf") == 0;
}

static inline const td_file *td_model_file_of(const td_model *model, const td_tensor *tensor)
{
    return &model->members[tensor->file].file;
}

static inline td_extent td_model_extent_of(const td_model *model, const td_tensor *tensor)
{
    return (td_extent){td_model_file_of(model, tensor), tensor->offset};
}
