/* A selection's statistics. A first pass finds the range and the mean; a second measures the spread
 * about that mean, which stays accurate however large the mean is, and fills the histogram. */
#pragma once

#include "core/stats/summary.h"

enum { TD_BINS = 64 };

typedef struct td_figures {
    td_summary summary;
    uint64_t finite; /* if 0, nothing below has a meaning, nor has the summary's range */
    double mean, std;
    uint64_t counts[TD_BINS];
} td_figures;

typedef struct td_stats {
    td_subject subject; /* set by the caller, who zeroes the rest */
    td_outline outline;
    td_figures figures;
    td_error error; /* why there are no figures, unless its code is TD_OK */
    bool has_sha256;
    uint8_t sha256[TD_HASH_BYTES];
} td_stats;

/* A tensor that cannot be decoded gets an error of its own, and the others go on. */
td_status td_stats_compute(td_stats *items, size_t count, const td_work *work, td_error *err);

/* Equal steps over the summary's range, as in NumPy. Only the last bin holds its end. */
void td_histogram_edges(double edges[TD_BINS + 1], const td_summary *summary);
