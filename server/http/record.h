/* Works out how a request went, and tells the counters and the access log. */
#pragma once

#include "server/http/request.h"

/* Just before the answer is handed to libmicrohttpd. */
void td_record_answer(td_request *request);
/* Once it has been sent, or given up. */
void td_record_end(const td_request *request, bool is_whole);
