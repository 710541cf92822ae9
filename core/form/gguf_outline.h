/* The outline of a GGUF language model: its architecture and sizes, checked against its tensors.
 * The tensors, the config and the tokenizer all start from it. */
#pragma once

#include "core/form/gguf_architectures.h"
#include "core/form/gguf_keys.h"

typedef struct td_gguf_outline {
    const td_gguf_architecture *architecture;
    const td_tensor_set *set; /* dequantized, with the stored names */
    td_gguf_keys keys;        /* the architecture's own */
    uint64_t blocks, heads, kv_heads, sizes[TD_SIZE_COUNT];
    unsigned biases;
    bool is_tied;
    bool is_ollamas; /* Ollama's converter made it, and not llama.cpp's */
} td_gguf_outline;

/* Succeeds only if the set has every tensor that transformers will look for, in its shape, and no
 * other that matters. */
td_status td_gguf_outline_read(td_gguf_outline *outline, const td_context *context,
                               const td_tensor_set *set, td_error *err);

/* By its stored name. The entry is zeroed if there is none. */
td_entry td_gguf_tensor(const td_gguf_outline *outline, const char *name);

/* How many tensors it has once each expert is one, or at most TD_MAX_TENSORS + 1. */
uint64_t td_gguf_tensor_count(const td_model *model);
