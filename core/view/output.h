/* An output is a selection of a tensor in some dtype. Planning it reads no data, and yields its
 * length. */
#pragma once

#include "core/array/selection.h"
#include "core/base/hash.h"
#include "core/model/model.h"
#include "core/pool/pool.h"
#include "core/quant/decoded.h"

typedef struct td_query {
    td_selector selector;
    td_dtype dtype;  /* TD_DTYPE_UNKNOWN: as stored */
    bool reals_only; /* integers and booleans stay as stored */
    td_device device;
} td_query;

typedef struct td_output {
    const td_tensor *tensor;
    td_selection selection;
    td_dtype dtype;
    const char *dtype_name;
    uint64_t bytes;

    td_dtype source;  /* what reading the tensor gives: F32 for a packed one, else its own type */
    bool cuts_blocks; /* if not, the selection's walk counts in blocks of the source */
    bool is_extent;   /* its bytes lie in the file as they are, from extent_offset on */
    uint64_t extent_offset;
    td_conversion conversion; /* unless dtype is source */
} td_output;

/* With a dtype, a quantized weight is decoded, whether it is given as stored or as decoded.
 * output->tensor is the one that was planned. */
td_status td_output_plan(td_output *output, const td_model *model, const td_tensor *tensor,
                         const td_query *ask, td_pool *pool, td_arena *arena, td_error *err);

/* Whether dtype=f32 would work on the tensor. */
bool td_tensor_is_convertible(const td_model *model, const td_tensor *tensor);

static inline bool td_output_is_converted(const td_output *output)
{
    return output->dtype != output->tensor->dtype || td_tensor_is_decoded(output->tensor);
}

/* Hashes all that decides the output's bytes, given the model's revision. */
void td_output_hash(td_hash *hash, const td_output *output);
