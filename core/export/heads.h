/* How many attention heads a model has, which no tensor's shape tells. */
#pragma once

#include "core/model/model.h"

/* 0 is unknown. Where layers differ, each is the greatest common divisor of their counts. */
typedef struct td_heads {
    uint64_t query, key_value;
} td_heads;

/* From GGUF's metadata keys, else from config.json, else from params.json. */
td_status td_read_heads(td_heads *heads, const td_model *model, td_error *err);
