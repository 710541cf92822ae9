/* The config.json that goes with converted weights. */
#pragma once

#include <jansson.h>

#include "core/base/buffer.h"
#include "kernels/dtype.h"

/* Changes the config to say that its weights are of this float type, and appends it. */
td_status td_append_converted_config(td_buffer *out, json_t *config, td_dtype dtype, td_error *err);
