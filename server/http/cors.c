#include "server/http/cors.h"

/* The configured text that lets the request's origin in, or NULL. */
static const char *allowed_origin(const td_request *request)
{
    const td_buffer *origins = &request->service->config->cors_origins;
    const char *origin = origins->length ? td_request_header(request, "Origin") : NULL;
    for (size_t i = 0; origin && i < TD_ITEM_COUNT(origins, const char *); i++) {
        const char *allowed = TD_ITEMS(origins, const char *)[i];
        if (strcmp(allowed, "*") == 0 || strcmp(allowed, origin) == 0)
            return allowed;
    }
    return NULL;
}

bool td_is_preflight(const td_request *request)
{
    return strcmp(request->method, MHD_HTTP_METHOD_OPTIONS) == 0 && allowed_origin(request) &&
           td_request_header(request, "Access-Control-Request-Method");
}

void td_add_cors_headers(td_request *request)
{
    if (request->service->config->cors_origins.length)
        td_set_header(request, MHD_HTTP_HEADER_VARY, "Origin");
    const char *origin = allowed_origin(request);
    if (!origin)
        return;
    td_set_header(request, "Access-Control-Allow-Origin", origin);
    if (!td_is_preflight(request)) {
        td_set_header(request, "Access-Control-Expose-Headers", "*");
        return;
    }
    td_set_header(request, "Access-Control-Allow-Methods", "GET, HEAD, POST");
    /* "*" does not cover Authorization, so that is named too. */
    td_set_header(request, "Access-Control-Allow-Headers", "Authorization, *");
    td_set_header(request, "Access-Control-Max-Age", "600");
}
