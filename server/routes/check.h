/* Checks one model, for the route and for `tensord check`. */
#pragma once

#include "core/stats/check.h"
#include "server/routes/long_work.h"

typedef struct td_checker {
    const td_context *context;
    const td_work *work;
    td_long_work *admitted; /* or NULL, outside the daemon */
    td_buffer *text;

    /* Of the model's tensors. */
    size_t read, faulty, undecoded;
    size_t unreadable, nonfinite; /* of the faulty ones. The others would only overflow f16 */
    td_error error;               /* why they cannot be listed, unless the code is TD_OK */
} td_checker;

typedef void td_append_finding_fn(td_buffer *text, const td_check *item);

/* Reads every tensor, and appends those that have a finding. What is wrong with the model goes
 * into the checker; the call fails only if the work cannot go on. */
td_status td_check_model(td_checker *c, const td_model *model, td_append_finding_fn *append,
                         td_error *err);
/* The same, as one JSON object. */
td_status td_check_model_as_json(td_checker *c, const td_model *model, td_error *err);

/* NaN if there is no finite value. */
double td_largest_magnitude(const td_summary *summary);
