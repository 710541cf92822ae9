/* The first pass over a selection: all that can be learnt without knowing its range. */
#pragma once

#include "core/stats/pass.h"

typedef struct td_summary {
    uint64_t nan, inf, zeros;
    uint64_t f16_overflow;    /* finite values that F16 would round to infinity */
    uint64_t first_nonfinite; /* in row-major order; UINT64_MAX when there is none */
    double min, max, sum;     /* of the finite values; the sum is scaled */
} td_summary;

td_status td_summarize(td_summary *summary, const td_work *work, const td_subject *subject,
                       const td_outline *outline, double scale, td_error *err);

/* Appends first_nonfinite as JSON: "[5,7]" or "null". */
void td_summary_append_index(td_buffer *out, const td_summary *summary, const td_outline *outline);

/* Moves the finite values to the front, and returns their number. */
size_t td_keep_finite(double *values, size_t count);
