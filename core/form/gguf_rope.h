/* A GGUF's rotary embeddings, as settings in config.json. */
#pragma once

#include "core/form/gguf_outline.h"

/* Adds them as td_json_with does, so *config may be or become NULL. A bad key fails in the
 * outline's keys. */
td_status td_gguf_add_rope(json_t **config, td_gguf_outline *outline, const td_context *context,
                           td_error *err);
