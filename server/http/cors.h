/* Cross-origin resource sharing, for the origins that the settings name. */
#pragma once

#include "server/http/request.h"

/* Whether a browser asks, on behalf of such an origin, if it may send a request. */
bool td_is_preflight(const td_request *request);
/* Adds what any answer to this request needs, if anything. */
void td_add_cors_headers(td_request *request);
