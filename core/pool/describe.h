#pragma once

#include <jansson.h>

#include "core/pool/pool.h"

/* The list of devices that /info shows. NULL without memory. */
json_t *td_pool_describe(const td_pool *pool);
