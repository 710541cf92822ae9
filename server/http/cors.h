/* Cross-origin resource sharing, for the origins that the settings name. */
#pragma once

#include "server/http/request.h"

/* Whether this is a browser's preflight request from one of those origins. */
bool td_is_preflight(const td_request *request);
/* Adds the CORS headers, if any, that every response to this request needs. */
void td_add_cors_headers(td_request *request);
