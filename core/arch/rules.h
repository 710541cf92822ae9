/* What tells one kind of model from another. Rules are tried in order, and the first wins whose
 * clues all hold. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TD_MAX_CLUES = 4, TD_MAX_SIZES = 3, TD_MAX_RULES = 160 };

typedef enum td_test {
    TD_HAS,    /* some module matches; its shape is as given, or cannot be told */
    TD_SHAPED, /* some module matches, and its shape is known to be as given */
    TD_NO,     /* no module matches */
    TD_MOSTLY, /* three tensors in four match */
    TD_ALSO,   /* always holds; a match is only mentioned in the explanation */
} td_test;

/* A pattern is a module's name without its wrappers. '.' and '_' are one separator, '#' is a word
 * that is a number, "{a,b}" is a choice, and a final '*' is anything more. */
typedef struct td_clue {
    td_test test;
    const char *pattern;
    uint32_t out[TD_MAX_SIZES], in[TD_MAX_SIZES]; /* the sizes allowed; none allows any */
    uint32_t from_block;                          /* the minimum of the pattern's last '#' */
    bool in_first_block;                          /* that '#' is 0 */
    const char *spelling;                         /* text that the name must hold as it is */
} td_clue;

typedef enum td_role {
    TD_WHOLE_KIND, /* `name` is the kind, whatever else the file holds */
    TD_CONTROLNET, /* makes a ControlNet of the denoiser that a later rule finds */
    TD_DENOISER,   /* `name` is the family of a checkpoint, a ControlNet or a delta */
    TD_DELTA_ONLY, /* the same, but only for a delta: a whole model would show more */
    TD_LOOKALIKE,  /* a later rule would match it wrongly; `name` is what it may be, or NULL */
    TD_LANGUAGE,   /* no delta; its clues start with the tokens, the layers and the last norm */
    TD_COMPONENT,  /* no delta; `name` is the kind */
} td_role;

typedef struct td_rule {
    td_role role;
    const char *name;
    td_clue clues[TD_MAX_CLUES];
} td_rule;

extern const td_rule td_rules[];
extern const size_t td_rule_count;
