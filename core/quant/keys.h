/* The keys that quantization settings may have. Any other that is switched on may change what the
 * codes mean, and so refuses them: TD_NEEDS_SCALES, with its name. */
#pragma once

#include "core/quant/config.h"

/* `known` is a list for td_matches_any. `whose` goes before "setting" in the message. */
td_status td_check_keys(json_t *settings, const char *known, const char *whose, td_error *err);
/* All of config->settings, by their method. */
td_status td_check_settings(const td_quant_config *config, const td_model *model, td_error *err);
