/* A base's modules by key, and the search among them for the one that a delta's module patches. */
#pragma once

#include "core/arch/module.h"
#include "core/arch/spelling.h"
#include "core/fit/fit.h"

typedef struct td_sites {
    const char *family; /* whose spellings are translated; or NULL */
    bool has_component[TD_COMPONENT_COUNT];
    uint64_t clip_layers[TD_COMPONENT_COUNT];
    bool may_be_reshaped;
    td_buffer sites, key;
    td_arena arena;
} td_sites;

/* They must be freed either way. */
td_status td_sites_init(td_sites *sites, const td_model *base, const char *family, td_error *err);
void td_sites_free(td_sites *sites);

/* With TD_WRONG_SHAPE and TD_WIDENS_INPUT, *found is what the base has. A shortage marks sites->key
 * as failed. */
td_outcome td_attach(td_module *found, td_sites *sites, const td_module *patch);
