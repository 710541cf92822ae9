/* A GGUF language model as the repo that transformers would have saved. Everything here fails with
 * TD_UNSUPPORTED_ARCHITECTURE for what it does not know, and names that. */
#pragma once

#include "core/array/tensor_set.h"

/* The tensors with transformers' names, axes and values, from the model's dequantized set. It is a
 * kept plan. */
td_status td_set_from_gguf(const td_tensor_set **set, const td_context *context,
                           const td_tensor_set *from, td_error *err);

/* A new config.json, without a dtype. */
td_status td_gguf_config(json_t **config, const td_context *context, const td_model *model,
                         td_error *err);

typedef struct td_text_file {
    const char *name;
    td_text text;
} td_text_file;

typedef struct td_text_files {
    const td_text_file *files;
    size_t count;
} td_text_files;

/* The tokenizer's files and generation_config.json; none if it has no tokenizer. It is a kept plan.
 */
td_status td_gguf_side_files(const td_text_files **files, const td_context *context,
                             const td_model *model, td_error *err);

/* About the most memory that all three take. */
uint64_t td_gguf_memory(const td_model *model);

/* ---- For matching an adapter to a base of the other format ---- */

typedef struct td_gguf_name {
    char text[96];      /* for a stack of experts, a '#' stands for the number of each */
    bool is_permuted;   /* see td_gguf_permute */
    bool is_transposed; /* transformers holds it as [in, out] */
} td_gguf_name;

/* What transformers calls a tensor such as "blk.0.attn_q.weight". `architecture` is the value of
 * general.architecture. False if either is unknown. */
bool td_gguf_translate(td_gguf_name *name, const char *architecture, td_text stored);

/* The input with the rows of each head in the other format's order: llama.cpp's if `to_gguf`, else
 * that of transformers. `head_size` must be even and divide the first axis, and a row must be whole
 * blocks. */
const td_array *td_gguf_permute(td_arena *arena, const td_array *input, uint64_t head_size,
                                bool to_gguf);
