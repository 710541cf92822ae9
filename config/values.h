/* From the text of a setting to its field, one function for each kind of value. */
#pragma once

#include "config/settings.h"

td_parse_fn td_set_switch, td_set_either, td_set_text, td_set_count, td_set_size, td_set_device,
    td_set_dtype, td_set_dtype_rule, td_set_isa, td_set_origin;
