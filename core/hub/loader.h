/* How transformers and diffusers load a checkpoint. A converted copy must load to the same
 * values. */
#pragma once

#include <jansson.h>

#include "core/array/tensor_set.h"

typedef struct td_loader_facts {
    td_dtype dtype;   /* that is asked for */
    td_buffer kept;   /* globs of the tensors that the loader holds in F32 all the same */
    bool keeps_plain; /* there are too many of those to list */
    bool has_f32_on_purpose;
    bool is_quantized; /* some weight is decoded */
    bool is_mlx, is_same_in_mlx;
    bool reads_separate_experts, transposes_stacked_experts;
} td_loader_facts;

/* `set` is the dequantized one. The facts are to be freed even after a failure. */
td_status td_loader_facts_init(td_loader_facts *facts, const json_t *config, td_dtype dtype,
                               const td_tensor_set *set, td_error *err);
void td_loader_facts_free(td_loader_facts *facts);

/* The dtype in which to serve a tensor, so that the loader gets the values that it would get from
 * the source. TD_DTYPE_UNKNOWN: as stored. */
td_dtype td_loader_dtype(const td_loader_facts *facts, const td_entry *tensor);
/* TD_UNSUPPORTED_CONVERSION unless a plain model has a place for the tensor as it is decoded. */
td_status td_loader_check(const td_loader_facts *facts, const td_entry *tensor, td_error *err);
