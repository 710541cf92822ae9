/* A model in one float type, as the files that transformers would save: safetensors shards, their
 * index, and config.json. Each is a view; no file holds its bytes. */
#pragma once

#include "core/form/form.h"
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

typedef struct td_converted_query {
    const td_model *model;
    const td_model *adapter; /* to merge in; or NULL */
    td_dtype dtype;          /* F32, F16 or BF16. With an adapter, unknown keeps the base's types */
    bool portable;           /* as in td_member_hash */
} td_converted_query;

bool td_is_peft_adapter(const td_model *model);
/* Whether a directory's main weights, which may be NULL, are safetensors or PyTorch and have a
 * config. Else says why not. */
td_status td_converted_check(const td_model *model, td_error *err);
/* The kept plan. A GGUF's has its tokenizer too. */
td_status td_converted_get(const td_converted **converted, const td_context *context,
                           const td_converted_query *query, td_error *err);
/* About the most memory that making that plan takes. */
uint64_t td_converted_memory(const td_converted_query *query);

/* Appends the JSON of the route `pretrained`: the configs and the tensors that such files would
 * hold. The form's names are taken to be transformers'. An unknown dtype keeps the plain floats. */
td_status td_converted_describe(td_buffer *out, const td_context *context, const td_model *model,
                                const td_form *form, td_dtype dtype, td_error *err);

/* Whether `other`, which lies beside the main weights, is the same weights in another form. */
bool td_converted_replaces(const td_model *main, const td_model *other);
