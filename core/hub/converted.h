/* A model in one float type, as the files that transformers would save: safetensors shards, their
 * index, and config.json. Each is a view; no file holds its bytes. */
#pragma once

#include "core/model/model.h"
#include "core/view/view.h"

typedef struct td_converted_file {
    const char *name;
    td_view *view;
    char tag[TD_TAG_DIGITS + 1];
} td_converted_file;

typedef struct td_converted {
    bool is_quantized;
    const char *named_weights; /* the file that config.json tells transformers to load; or NULL */
    td_converted_file *files;
    size_t file_count;
} td_converted;

/* Whether it has a config and is in a format that transformers saves. Else says why not. */
td_status td_converted_check(const td_model *model, td_error *err);
/* The kept plan. `dtype` is F32, F16 or BF16, and `portable` is as in td_member_hash. */
td_status td_converted_get(const td_converted **converted, const td_context *context,
                           const td_model *model, td_dtype dtype, bool portable, td_error *err);
/* About the most memory that making that plan takes. */
uint64_t td_converted_memory(const td_model *model);

/* Whether `other`, which lies beside the main weights, is the same weights in another form. */
bool td_converted_replaces(const td_model *main, const td_model *other);
