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

/* Something that is worked out from a model when it is first needed, and freed with the model. It
 * is the first member of its owner's struct. */
typedef struct td_note {
    void (*release)(struct td_note *note);
} td_note;

typedef enum td_note_slot {
    TD_NOTE_DECODED,
    TD_NOTE_AS_F32,
    TD_NOTE_AS_F16,
    TD_NOTE_AS_BF16,
    TD_NOTE_SLOTS
} td_note_slot;

/* What the next scan needs in order to tell that shards are being replaced one by one. */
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
    _Atomic(td_note *) notes[TD_NOTE_SLOTS];
} td_model;

td_model *td_model_ref(td_model *model);
void td_model_unref(td_model *model);

/* Takes the note, and returns the one that the slot now holds: another thread may have been first.
 */
td_note *td_model_keep_note(const td_model *model, td_note_slot slot, td_note *note);

/* The position of the first tensor whose name is not before `name`. */
size_t td_model_seek(const td_model *model, td_text name);
/* NULL when there is none. */
const td_tensor *td_model_tensor(const td_model *model, td_text name);
const td_file *td_model_file(const td_model *model, td_text name);

/* These name the nearest matches when they fail. */
td_status td_model_find_tensor(const td_tensor **tensor, const td_model *model, td_text name,
                               td_error *err);
td_status td_model_find_file(const td_file **file, const td_model *model, td_text name,
                             td_error *err);

/* td_meta_read for all its shards; the first that has a key gives its value. */
td_status td_model_read_meta(td_meta *meta, const td_model *model, td_error *err);

/* Fails with TD_STALE_FILE when any of its files has changed since it was indexed. */
td_status td_model_verify(const td_model *model, td_error *err);

static inline const td_file *td_model_file_of(const td_model *model, const td_tensor *tensor)
{
    return &model->members[tensor->file].file;
}
