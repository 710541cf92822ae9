/* Reading JSON into jansson's values. */
#pragma once

#include <jansson.h>

#include "core/base/text.h"

/* Use this, never json_load*. It fails only for want of memory. For text that is not JSON, *value
 * is NULL and *fault, unless NULL, says why. */
td_status td_json_parse(json_t **value, json_error_t *fault, td_text text, size_t flags,
                        td_error *err);
