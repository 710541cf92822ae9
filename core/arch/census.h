/* One pass over a table's modules, which notes what each clue of each rule matches. */
#pragma once

#include "core/arch/module.h"
#include "core/arch/rules.h"

/* Tensors are counted from the table's first. */
typedef struct td_sighting {
    uint32_t tensors; /* in the modules that match, and whose shape does not say otherwise */
    uint32_t example; /* where one of them starts */
    uint32_t last_block;
    bool shape_agrees;  /* in the example */
    bool shape_differs; /* in some other module of such a name */
} td_sighting;

typedef struct td_census {
    const td_tensor *tensors;
    size_t tensor_count;
    size_t deltas, matrices; /* modules that patch a weight, and that hold one */
    const char *delta_form;
    td_sighting sightings[TD_MAX_RULES][TD_MAX_CLUES];
} td_census;

void td_census_take(td_census *census, const td_tensor *tensors, size_t count);
bool td_census_upholds(const td_census *census, size_t rule);
/* The module that a clue matched. False if it matched none. */
bool td_census_example(td_module *module, const td_census *census, size_t rule, size_t clue);
