/* How far apart two tensors of one shape are, whatever their types. */
#pragma once

#include "core/stats/pass.h"

/* Over the pairs in which both values are finite. A figure that is not defined is NaN. */
typedef struct td_distance {
    uint64_t nonfinite;
    double max_abs, rmse, cosine;
    double relative_error; /* the norm of the difference, over that of the second tensor */
} td_distance;

typedef struct td_diff {
    td_subject subjects[2]; /* set by the caller, who zeroes the rest */
    td_distance distance;
    td_error error; /* why there is no distance, unless its code is TD_OK */
} td_diff;

/* A pair that cannot be decoded gets an error of its own, and the others go on. */
td_status td_diff_compute(td_diff *items, size_t count, const td_work *work, td_error *err);
