/* Reads a tensor once, and finds what is wrong with it. Nothing is hashed or binned, and integers
 * are not decoded. */
#pragma once

#include "core/stats/summary.h"

typedef struct td_check {
    td_subject subject; /* set by the caller, who zeroes the rest */
    td_outline outline;
    td_summary summary;
    td_error error; /* why its values were not seen, unless the code is TD_OK */
} td_check;

/* It fails only when out of memory. */
td_status td_check_run(td_check *items, size_t count, const td_work *work, td_error *err);

/* Whether its bytes were all read, but cannot be decoded. That does not mean that the file is
 * damaged. */
static inline bool td_check_is_undecoded(const td_check *item)
{
    return item->error.code == TD_UNSUPPORTED_DTYPE || item->error.code == TD_NEEDS_SCALES;
}

static inline bool td_check_is_faulty(const td_check *item)
{
    if (item->error.code != TD_OK)
        return !td_check_is_undecoded(item);
    return item->summary.nan || item->summary.inf || item->summary.f16_overflow;
}
