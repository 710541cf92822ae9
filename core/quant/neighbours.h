/* The tensors near a quantized weight. One that is neither applied nor known to be harmless may
 * affect its values, so the weight is refused. */
#pragma once

#include "core/quant/layer.h"

/* Whether it only serves to quantize activations, or the cache of keys and values. */
bool td_is_activation_scale(const td_model *model, const td_tensor *tensor);

/* Appends a copy of each loose scale: one named like a scale or rotation, that no weight owns. */
void td_find_loose_scales(td_buffer *found, const td_model *model);

/* The scales by which AWQ's model divides the layer's input; or NULL. */
const td_tensor *td_input_divisors(const td_layer *layer);

/* layer->stem must be set, and layer->weight too if it has a scheme. */
td_status td_check_neighbours(const td_layer *layer, td_error *err);
/* A file or a tensor that is named as part of a map from layers to scales; or NULL. */
const char *td_find_scale_map(const td_model *model);
