/* An array less one: Gemma multiplies by 1 + w, and a GGUF stores that sum. */
#pragma once

#include "core/array/array.h"

/* The result is F32, to which the input must be convertible. */
const td_array *td_minus_one(const td_context *context, const td_array *input);
