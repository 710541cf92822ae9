/* "Did you mean": the few names closest to one that was not found. */
#pragma once

#include "core/base/text.h"

enum { TD_MAX_NEAREST = 3, TD_FEW_NAMES = 1024 };

typedef struct td_nearest {
    td_text wanted;
    size_t max_count, count; /* max_count is at most TD_MAX_NEAREST */
    td_text names[TD_MAX_NEAREST];
    size_t distances[TD_MAX_NEAREST];
    char sentence[512];
} td_nearest;

/* The name must outlive `nearest`. */
void td_nearest_offer(td_nearest *nearest, td_text name);

/* Sets the name at an index of a sorted array, and returns whether it may be suggested. */
typedef bool td_name_at_fn(td_text *name, const void *array, size_t at);

/* The index of the first name that does not sort before `wanted`. */
size_t td_names_seek(td_name_at_fn *name_at, const void *array, size_t count, td_text wanted);

/* Offers all the names of an array of up to TD_FEW_NAMES. Of a larger one it offers a bounded
 * number: those that sort next to the wanted name, or next to it with a part or two corrected. */
void td_nearest_search(td_nearest *nearest, td_name_at_fn *name_at, const void *array,
                       size_t count);

/* "; did you mean 'a' or 'b'?", or "" when nothing was offered. */
const char *td_nearest_hint(td_nearest *nearest);
