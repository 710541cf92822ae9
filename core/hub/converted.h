/* A model in one float type, as the files that transformers would save: safetensors shards, their
 * index, and config.json. They are planned once for each model and type, and live as long as the
 * model. No file holds their bytes. */
#pragma once

#include "core/view/view.h"

typedef struct td_converted_file {
    const char *name;
    uint64_t bytes;
    char tag[TD_TAG_DIGITS + 1];
    td_text text;        /* of the index or the config; `data` is NULL for a shard */
    size_t first, count; /* a shard's, of td_converted's tensors */
} td_converted_file;

typedef struct td_converted {
    td_note note;
    td_dtype dtype;
    td_tensor *tensors; /* as decoded, less those that a plain model lacks */
    td_dtype *types;    /* of each; TD_DTYPE_UNKNOWN: as stored */
    bool is_quantized;
    const char *named_weights; /* the file that config.json tells transformers to load; or NULL */
    struct json_t *metadata;   /* of every shard */
    td_converted_file *files;
    size_t file_count;
    td_arena arena;
} td_converted;

/* Whether it has a config and is in a format that transformers saves. Else says why not. */
td_status td_converted_check(const td_model *model, td_error *err);
/* `dtype` is F32, F16 or BF16. `portable` is as in td_member_hash, and the same in every call. */
td_status td_converted_get(const td_converted **converted, td_model *model, td_dtype dtype,
                           bool portable, const td_engine *engine, td_error *err);
/* Fills an empty view of the model. */
td_status td_converted_plan(td_view *view, td_model *model, const td_converted *converted,
                            const td_converted_file *file, td_error *err);

/* Whether `other`, which lies beside the main weights, is the same weights in another form. */
bool td_converted_replaces(const td_model *main, const td_model *other);
