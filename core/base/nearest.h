/* "Did you mean": the few names closest to one that was not found. */
#pragma once

#include "core/base/text.h"

enum { TD_MAX_NEAREST = 3 };

typedef struct td_nearest {
    td_text wanted;
    size_t most, count; /* most: how many to keep, up to TD_MAX_NEAREST */
    td_text names[TD_MAX_NEAREST];
    size_t distances[TD_MAX_NEAREST];
    char sentence[512];
} td_nearest;

/* The name must outlive `nearest`. */
void td_nearest_offer(td_nearest *nearest, td_text name);
/* "; did you mean 'a' or 'b'?", or "" when nothing was offered. */
const char *td_nearest_hint(td_nearest *nearest);
