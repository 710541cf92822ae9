/* How many attention heads a model has, which no tensor's shape tells. */
#pragma once

#include "core/array/tensor_set.h"

/* 0 is unknown. Where layers differ, each is the greatest common divisor of their counts. */
typedef struct td_heads {
    uint64_t query, key_value;
} td_heads;

/* From GGUF's metadata keys, else from config.json, else from params.json. */
td_status td_read_heads(td_heads *heads, const td_context *context, const td_tensor_set *set,
                        td_error *err);
