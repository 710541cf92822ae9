/* One pass over a table's modules, which records what each clue of each rule matches. */
#pragma once

#include "core/arch/module.h"
#include "core/arch/rules.h"

/* What one clue matches. */
typedef struct td_clue_match {
    uint32_t tensors; /* in the modules whose name matches and whose shape does not differ */
    uint32_t example; /* the index of the first tensor of one such module */
    uint32_t last_block;
    bool shape_agrees;  /* in the example */
    bool shape_differs; /* in some other module of such a name */
} td_clue_match;

typedef struct td_rule_matches {
    const td_tensor *tensors;
    size_t tensor_count;
    size_t deltas, matrices; /* modules that patch a weight, and that hold one */
    const char *delta_form;
    td_clue_match clues[TD_MAX_RULES][TD_MAX_CLUES];
} td_rule_matches;

void td_match_rules(td_rule_matches *matches, const td_tensor *tensors, size_t count);
bool td_rule_holds(const td_rule_matches *matches, size_t rule);
/* The module that a clue matched. False if it matched none. */
bool td_clue_example(td_module *module, const td_rule_matches *matches, size_t rule, size_t clue);
