/* Which scheme, if any, a stored tensor belongs to. */
#pragma once

#include "core/formats/limits.h"
#include "core/quant/layer.h"

/* Whether the model's format can hold these schemes. A config.json beside a GGUF or ONNX file does
 * not describe that file, but the model that it was converted from. */
bool td_has_schemes(const td_model *model);
/* False for most tensors, and reads nothing. */
bool td_may_be_quantized(const td_model *model, const td_tensor *tensor);
/* The packed weight whose logical name this is, or NULL. */
const td_tensor *td_packed_as(const td_model *model, td_text name);
/* Writes "X.weight" for a packed weight such as X.qweight, or returns false. Reads nothing. */
bool td_logical_name(char name[TD_MAX_NAME_BYTES], const td_model *model, const td_tensor *tensor);
/* Describes layer->stored. TD_OK with no weight.scheme means that it holds its own values. */
td_status td_recognise(td_layer *layer, td_error *err);
