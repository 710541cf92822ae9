/* Handlers that read whole models before they answer. Their work ends when the client leaves or the
 * daemon stops. */
#pragma once

#include "core/stats/work.h"
#include "server/http/request.h"

/* Writes the answer's JSON. */
typedef td_status td_answer_fn(td_buffer *text, const td_request *request, const td_work *work,
                               td_error *err);
td_status td_respond_after_work(td_request *request, td_answer_fn *answer, td_error *err);

/* Whether match= is absent or fits the tensor's name. */
bool td_request_matches(const td_request *request, const td_tensor *tensor);
