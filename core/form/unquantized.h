/* A quantized transformers model as the plain one would be saved. A quantizer may rename a weight,
 * or transpose it. */
#pragma once

#include "core/array/tensor_set.h"

/* `from` is a dequantized set, and is itself the result where nothing differs. */
td_status td_set_unquantized(const td_tensor_set **set, const td_context *context,
                             const td_tensor_set *from, td_error *err);
