/* What stats, diff and check share. They read whole models before they respond, and stop when the
 * client leaves or the daemon does. */
#pragma once

#include "core/stats/pass.h"
#include "server/http/request.h"

typedef struct td_long_work {
    td_request *request;
    td_work work;
    td_buffer text;         /* the response's JSON */
    uint64_t reader_memory; /* that the request has been admitted for */
} td_long_work;

/* Gets the request a slot, calls `run` to write the text, and responds with that. */
td_status td_respond_after_work(td_request *request, td_status run(td_long_work *, td_error *),
                                td_error *err);
/* Admits the request for reading these subjects side by side, and for its text so far. */
td_status td_admit_subjects(td_long_work *w, const td_subject *subjects, size_t count,
                            td_error *err);

/* Whether match= is absent or fits this terminated name. */
bool td_request_matches(const td_request *request, td_text name);

/* ---- JSON lists with an item for each tensor, which `tensord check` writes too ---- */

/* Starts an item of the list that `text` has open, up to the end of its "name". */
void td_begin_item(td_buffer *text, td_text name);
/* These append a member after others. A figure that is NaN is not defined, and becomes null. */
void td_append_figure(td_buffer *text, const char *key, double figure);
void td_append_error(td_buffer *text, const td_error *error);
