/* A model in another form: a tensor set that is made from the model's own. */
#pragma once

#include "core/array/tensor_set.h"

enum { TD_MAX_LORAS = 16 };

typedef struct td_lora {
    const td_model *model;
    double scale;
} td_lora;

/* The steps apply in this order. Zeroed means the model as it is. */
typedef struct td_form {
    td_text prefix; /* to strip; `data` is NULL for none */
    bool as_transformers;
    td_lora loras[TD_MAX_LORAS];
    size_t lora_count;
} td_form;

/* The parameters as terminated text; `data` is NULL for one that is absent. */
typedef struct td_form_params {
    td_text strip_prefix, names;
    size_t lora_count;
    const char *const *scales; /* of the first LoRAs */
    size_t scale_count;
} td_form_params;

/* Fills in everything but the LoRAs' models, which the caller finds. */
td_status td_form_parse(td_form *form, const td_form_params *params, td_error *err);

static inline bool td_form_changes(const td_form *form)
{
    return form->prefix.data || form->as_transformers || form->lora_count;
}

/* Without `dequantized`, quantized weights stay as stored, unless a step needs their values. */
td_status td_set_in_form(const td_tensor_set **set, const td_context *context,
                         const td_model *model, const td_form *form, bool dequantized,
                         td_error *err);

/* The step for names=transformers, given a dequantized set. It does not ask whether the names of a
 * safetensors or PyTorch model are those of transformers. */
td_status td_set_as_transformers(const td_tensor_set **set, const td_context *context,
                                 const td_tensor_set *from, td_error *err);
