/* "Did you mean": the names that may have been meant by one that was not found. */
#pragma once

#include "core/base/text.h"

enum { TD_MAX_NEAREST = 3, TD_FEW_NAMES = 1024 };

/* How a name resembles the wanted one, from the least likely to be meant to the most. */
typedef enum td_likeness {
    TD_UNLIKE,
    TD_TWO_TYPOS,
    TD_ONE_WRONG_PART,
    TD_SHORTER_FORM, /* it is a part of the wanted name */
    TD_ONE_TYPO,
    TD_LONGER_FORM, /* the wanted name is a part of it */
    TD_OTHER_CASE,
} td_likeness;

typedef struct td_nearest {
    td_text wanted;
    size_t max_count, count; /* max_count is at most TD_MAX_NEAREST */
    td_text names[TD_MAX_NEAREST];
    td_likeness likeness; /* of all those names */
    char sentence[512];
} td_nearest;

/* Keeps the name if it is plausible, and no likelier one is offered. It must outlive `nearest`. */
void td_nearest_offer(td_nearest *nearest, td_text name);

/* Sets the name at an index of a sorted array, and returns whether it may be suggested. */
typedef bool td_name_at_fn(td_text *name, const void *array, size_t at);

/* The index of the first name that does not sort before `wanted`. */
size_t td_names_seek(td_name_at_fn *name_at, const void *array, size_t count, td_text wanted);

/* Offers all the names of an array of up to TD_FEW_NAMES. Of a larger one it offers a bounded
 * number: those that sort next to the wanted name, or next to it with a part or two corrected. */
void td_nearest_search(td_nearest *nearest, td_name_at_fn *name_at, const void *array,
                       size_t count);

/* "; did you mean 'a' or 'b'?", or "" when no name was plausible. */
const char *td_nearest_hint(td_nearest *nearest);
