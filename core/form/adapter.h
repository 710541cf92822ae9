/* What an adapter says about itself: PEFT's adapter_config.json, the same settings in diffusers'
 * metadata, or a GGUF's keys. All that is not known to be harmless is TD_CANNOT_MERGE. */
#pragma once

#include "core/form/form.h"
#include "core/form/patterns.h"

/* PEFT's settings for the tensors whose names begin with a prefix. */
typedef struct td_peft {
    td_text prefix;
    json_t *json;
    td_patterns ranks, alphas, parameters, token_indices;
} td_peft;

/* diffusers has settings for the denoiser and for each text encoder. */
enum { TD_MAX_PEFT_PARTS = 8 };

typedef struct td_adapter {
    td_lora lora;
    bool has_config; /* PEFT's file, without which it may not hold whole tensors */
    td_peft parts[TD_MAX_PEFT_PARTS];
    size_t part_count;

    bool is_gguf, is_from_ollama;
    char architecture[64];
    double alpha; /* of a GGUF */
    td_arena arena;
} td_adapter;

/* It must be freed even if this fails. */
td_status td_adapter_read(td_adapter *adapter, td_lora lora, td_error *err);
void td_adapter_free(td_adapter *adapter);

/* The settings for a module, and its path as their patterns see it. *peft is NULL if the adapter
 * has none at all. */
td_status td_adapter_peft(const td_peft **peft, td_text *path, const td_adapter *adapter,
                          td_text module, td_error *err);
bool td_peft_is_on(const td_peft *peft, const char *key);
/* What multiplies the product of a module's factors. `parameter` is that of experts, or NULL. */
td_status td_peft_scale(double *scale, const td_peft *peft, td_text path, const char *parameter,
                        uint64_t rank, td_error *err);

/* The model's metadata with these keys, parsed, as a new object. */
td_status td_read_keys(json_t **values, const td_model *model, const char *globs, td_error *err);
