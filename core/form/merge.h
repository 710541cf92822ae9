/* A base with LoRAs merged in. */
#pragma once

#include "core/form/form.h"

/* `base` is dequantized. Fails with TD_CANNOT_MERGE, which names the module or the setting. It is a
 * kept plan. */
td_status td_set_merged(const td_tensor_set **set, const td_context *context,
                        const td_tensor_set *base, const td_lora *loras, size_t count,
                        td_error *err);
/* About the most memory that merging this one adapter takes. */
uint64_t td_merge_memory(const td_model *base, const td_model *adapter);

/* Changes the base's config.json to describe the merged set: its vocabulary, and whether its
 * embeddings are still tied. */
td_status td_merge_config(json_t *config, const td_tensor_set *merged, td_error *err);
