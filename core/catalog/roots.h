/* What is served: the directories and files named on the command line. */
#pragma once

#include "core/base/arena.h"
#include "core/base/buffer.h"

typedef struct td_root {
    const char *directory;
    void *only;         /* a tsearch tree of the files in it that were named; NULL for all */
    const char *prefix; /* of its ids: "" or "NAME/" */
    const char *alias;  /* of main weights that lie directly in it */
} td_root;

typedef struct td_roots {
    td_buffer served;       /* td_root */
    td_buffer link_targets; /* const char *: more directories that symbolic links may lead into */
    td_arena arena;
} td_roots;

/* The argument is "PATH" or "NAME=PATH". Both functions fail with TD_BAD_SETTING. */
td_status td_roots_add(td_roots *roots, const char *argument, td_error *err);
td_status td_roots_allow_links_to(td_roots *roots, const char *directory, td_error *err);
void td_roots_free(td_roots *roots);

/* Whether the user named this file of the root's directory by itself. */
bool td_root_names(const td_root *root, const char *file);

/* The rule for symbolic links: one is followed only when its final target lies in a served
 * directory, in one that was allowed, or in the Hugging Face cache that holds the link, and is
 * not hidden there. */
typedef struct td_link_rule {
    td_buffer directories; /* canonical paths, each with its NUL */
} td_link_rule;

/* Made anew for each scan, since a served path may itself be a link that has moved. */
td_status td_link_rule_init(td_link_rule *rule, const td_roots *roots, td_error *err);
void td_link_rule_free(td_link_rule *rule);

typedef enum td_link_verdict { TD_LINK_ALLOWED, TD_LINK_LEAVES, TD_LINK_TO_HIDDEN } td_link_verdict;

/* `holder` is the directory that holds the link. Both paths are canonical. */
td_link_verdict td_link_judge(const td_link_rule *rule, const char *holder, const char *target);
/* The path of such a target from the Hugging Face cache on; NULL unless the link stays in one. */
const char *td_path_in_hub_cache(const char *holder, const char *target);
