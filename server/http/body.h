/* Hands a view's bytes to libmicrohttpd in the cheapest way that fits. */
#pragma once

#include "server/http/request.h"

/* Answers with the view, and takes it. Without `with_bytes` (HEAD, 304), nothing is read. */
td_status td_respond_view(td_request *request, unsigned status, td_view *view, bool with_bytes,
                          td_error *err);
