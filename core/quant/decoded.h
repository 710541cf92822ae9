/* A model's tensors as dtype= sees them. A quantized weight whose scales lie in other tensors is
 * one F32 tensor here, with its logical name and shape: a "decoded" tensor. No file holds its
 * bytes; td_view_plan takes it with a float dtype.
 *
 * This is worked out when it is first needed, once for each model, by any thread. Every pointer
 * lives as long as the model. The functions fail only for reasons that may pass, such as a file
 * that changed, and then remember nothing. */
#pragma once

#include "core/model/model.h"
#include "core/quant/weight.h"

/* In name order, without the companions that decoding applies. A weight that cannot be decoded
 * stays as it is stored, and planning it with a dtype gives TD_NEEDS_SCALES. */
td_status td_decoded_tensors(const td_tensor **tensors, size_t *count, td_model *model,
                             td_error *err);
/* By logical or by stored name; companions are found too. Names the nearest when there is none. */
td_status td_find_decoded(const td_tensor **tensor, td_model *model, td_text name, td_error *err);

/* The stored tensor that either name leads to, and a copy that describes it under this name: for a
 * packed weight's logical name, with its logical shape. The copy is not to be read. */
td_status td_find_named(td_tensor *named, const td_tensor **stored, td_model *model, td_text name,
                        td_error *err);

static inline bool td_tensor_is_decoded(const td_tensor *tensor)
{
    return tensor->flags & TD_TENSOR_DECODED;
}

/* The tensor that holds a decoded one's codes. Any other tensor is its own. */
static inline const td_tensor *td_stored_tensor(const td_tensor *tensor)
{
    return td_tensor_is_decoded(tensor) ? td_weight_behind(tensor)->tensors[TD_PLANE_CODES]
                                        : tensor;
}

/* The quantized weight that a stored or a decoded tensor is; NULL if it holds its own values. */
td_status td_weight_of(const td_weight **weight, const td_model *model, const td_tensor *tensor,
                       td_error *err);
/* TD_NEEDS_SCALES, with the reason, unless it can be decoded. Reads a g_idx the first time. */
td_status td_weight_check(const td_weight *weight, const td_model *model, td_error *err);
/* Both steps, for any tensor. */
td_status td_check_decodable(const td_model *model, const td_tensor *tensor, td_error *err);
/* TD_STALE_FILE if a companion's file or the configuration has changed since it was indexed. */
td_status td_weight_verify(const td_weight *weight, const td_model *model, td_error *err);
