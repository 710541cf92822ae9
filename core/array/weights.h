/* The kinds of array that finish a decoded weight. Both give F32. */
#pragma once

#include "core/array/nodes.h"

/* scale_parts.c: the input in as many equal parts as there are scales, each times its own. F32 must
 * hold the values of both. */
const td_array *td_scale_parts(const td_context *context, const td_array *input,
                               const td_array *scales);

/* transpose.c: the input, which is F32, with its last two axes swapped. It asks for each of the
 * input's values once, where a gather would have whole rows computed again for each band. */
const td_array *td_transpose(td_arena *arena, const td_array *input);
