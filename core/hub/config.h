/* The config.json that goes with converted weights. */
#pragma once

#include "core/catalog/model.h"

/* Appends the model's config, saying that its weights are plain and of this float type. */
td_status td_append_converted_config(td_buffer *out, const td_model *model, td_dtype dtype,
                                     td_error *err);
