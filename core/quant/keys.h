/* The keys that quantization settings may have. An unknown key that is switched on may change what
 * the codes mean, so it gives TD_NEEDS_SCALES, with its name in the message. */
#pragma once

#include "core/quant/config.h"

/* `known` is a list for td_matches_any. `whose` goes before "setting" in the message. */
td_status td_check_keys(json_t *settings, const char *known, const char *whose, td_error *err);
/* Checks all of config->settings against the keys of their method. */
td_status td_check_settings(const td_quant_config *config, const td_model *model, td_error *err);
