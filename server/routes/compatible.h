#pragma once

#include <jansson.h>

#include "core/arch/compatible.h"

/* Adds the fields that say what a model is to its summary, as td_json_with does. */
json_t *td_describe_kind(json_t *summary, const td_kind *kind);
/* The answer of GET /models/{id}/compatible. NULL without memory. */
json_t *td_describe_fit(const td_fit *fit);
