/* The rule for symbolic links: one is followed only when its final target lies in a served
 * directory, in one that was allowed, or in the Hugging Face cache that holds the link, and is
 * not hidden there. */
#pragma once

#include "core/catalog/roots.h"

typedef struct td_link_rule {
    td_buffer directories; /* canonical paths, each with its NUL */
} td_link_rule;

/* Made anew for each scan, since a served path may itself be a link that has moved. */
td_status td_link_rule_init(td_link_rule *rule, const td_roots *roots, td_error *err);
void td_link_rule_free(td_link_rule *rule);

typedef enum td_link_verdict { TD_LINK_ALLOWED, TD_LINK_LEAVES, TD_LINK_TO_HIDDEN } td_link_verdict;

/* `holder` is the directory that holds the link. Both paths are canonical. */
td_link_verdict td_link_judge(const td_link_rule *rule, const char *holder, const char *target);
