/* Quantized safetensors keep a weight's scales in other tensors, and nothing but the names says so.
 * Casting such a weight alone would give plausible wrong numbers. */
#pragma once

#include "core/catalog/model.h"

/* Fails with TD_NEEDS_SCALES if the tensor's real values depend on another tensor. */
td_status td_check_self_contained(const td_model *model, const td_tensor *tensor, td_error *err);
