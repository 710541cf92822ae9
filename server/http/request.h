/* One request, from its first header to the end of its answer. */
#pragma once

#include <microhttpd.h>

#include "config/settings.h"
#include "core/base/cache.h"
#include "core/catalog/catalog.h"
#include "core/view/view.h"
#include "server/http/access.h"
#include "server/http/access_log.h"
#include "server/http/admission.h"
#include "server/http/connections.h"
#include "server/http/counters.h"
#include "server/http/sendfile.h"

typedef struct td_route td_route;

/* What all requests share. */
typedef struct td_service {
    const td_config *config; /* as it was at the start */
    const td_route *routes;
    td_access access;
    td_catalog *catalog;
    td_engine engine;
    td_cache *results;            /* of stats and diff */
    td_sendfile_monitor *monitor; /* NULL without sendfile */
    td_connections connections;
    td_admission admission;
    td_counters *counters;
    td_access_log access_log;
    atomic_bool draining;
} td_service;

typedef struct td_param {
    td_text key, value; /* decoded, and terminated */
} td_param;

typedef struct td_request {
    td_service *service;
    struct MHD_Connection *mhd;
    td_connection *connection;
    const char *method, *version, *path; /* the path is still percent-encoded */
    td_buffer body;
    uint64_t body_bytes; /* received, whether kept or not */

    const td_route *route; /* NULL until one is found */
    bool rescanned;        /* this is the second try, after a file was found changed */
    td_param *params;
    size_t param_count;
    td_snapshot *snapshot; /* held while the handler runs */
    td_model *model;       /* held until the answer ends */
    td_text name;          /* what the route's {name} or {path} stands for */

    unsigned status;
    struct MHD_Response *response;
    td_buffer headers, error_headers; /* names and values in turn, each with its NUL */
    td_transfer transfer;
    td_ticket ticket;

    td_status error; /* that it was answered with */
    uint64_t response_bytes, delivered_before, began_us, responded_us;
    td_arena arena;
} td_request;

/* NULL when it is absent. */
const char *td_request_header(const td_request *request, const char *name);

/* Decodes the query, and refuses a parameter that the route does not list, or that is
 * repeated and is not `split`. */
td_status td_request_read_params(td_request *request, td_error *err);
/* `data` is NULL when it is absent. */
td_text td_request_param(const td_request *request, const char *key);

/* The result is terminated. Fails on a '%' that two hexadecimal digits do not follow. */
td_status td_percent_decode(td_text *decoded, td_arena *arena, td_text encoded, td_error *err);

/* For the answer that is made next. A failure shows when the answer is made. */
void td_set_header(td_request *request, const char *name, const char *value);
/* For the answer if it is an error, which drops the other headers. */
void td_set_error_header(td_request *request, const char *name, const char *value);
