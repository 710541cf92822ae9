/* From a request to its route's handler. One row of the route table holds all that is known of a
 * route. */
#pragma once

#include "server/http/request.h"

enum {
    TD_ROUTE_PUBLIC = 1 << 0,       /* needs no token */
    TD_ROUTE_CATALOG = 1 << 1,      /* needs the snapshot, as every route under a model does */
    TD_ROUTE_BROKEN_OK = 1 << 2,    /* also works for a model that cannot be read */
    TD_ROUTE_CHECKS_FILES = 1 << 3, /* notices a changed file by itself, when it opens one */
    TD_ROUTE_ANY_PARAMS = 1 << 4,   /* ignores unknown parameters */
    TD_ROUTE_ALL_MODELS = 1 << 5,   /* concerns every model, so a scoped token is refused */
};

struct td_route {
    const char *method; /* a GET route also serves HEAD; NULL ends the table */
    const char *path;   /* fixed, "/prefix/{path}", or "/models/{id}[/word[/{name}]]" */
    /* Makes the request's response, or fails. TD_STALE_FILE has it run again after a rescan. */
    td_status (*handle)(td_request *request, td_error *err);
    const char *const *params; /* ends with NULL */
    unsigned flags;
    const char *const *repeats; /* the parameters that may be given more than once */
    /* Makes the value of "error" in place of td_error_json, and may set headers; or NULL. */
    struct json_t *(*describe_error)(td_request *request, const td_error *error);
    const char *ignores; /* globs for parameters that it takes, but does not read or log; or NULL */
};

/* Once the headers have come: sets `path`, `authority` and `is_s3`. The arena shows a failure. */
void td_read_target(td_request *request);
/* Runs the request's handler. Afterwards the request has a response, unless memory ran out. */
void td_route_request(td_request *request);
