/* One request, from its first header to the end of its response. */
#pragma once

#include <microhttpd.h>

#include "config/settings.h"
#include "core/array/tensor_set.h"
#include "core/catalog/catalog.h"
#include "core/view/view.h"
#include "server/http/access.h"
#include "server/http/access_log.h"
#include "server/http/admission.h"
#include "server/http/connections.h"
#include "server/http/counters.h"
#include "server/http/pacing.h"
#include "server/http/sendfile.h"

typedef struct td_route td_route;

/* What all requests share. */
typedef struct td_service {
    const td_config *config; /* as it was at the start */
    const td_route *routes;
    td_access access;
    td_catalog *catalog;
    td_engine engine;
    td_sendfile_monitor *monitor;
    td_connections connections;
    td_admission admission;
    td_counters *counters;
    td_access_log access_log;
    atomic_bool draining;
} td_service;

typedef struct td_param {
    td_text key, value; /* decoded, and terminated */
} td_param;

typedef struct td_params {
    td_param *list;
    size_t count;
} td_params;

struct td_request {
    td_service *service;
    struct MHD_Connection *mhd;
    td_connection *connection;
    const char *method, *version, *path; /* the path is still percent-encoded */
    const char *authority;               /* of a target such as http://host/path; else NULL */
    bool is_s3;
    td_buffer body;
    uint64_t body_bytes; /* received, whether kept or not */

    td_token *token;       /* a reference; NULL until it is checked, or if none is needed */
    const td_route *route; /* NULL until one is found */
    bool rescanned;        /* this is the second try, after a file was found changed */
    td_params params;
    td_snapshot *snapshot; /* what the token may see; held while the handler runs */
    td_model *model;       /* held until the response ends */
    td_text name;          /* what the route's {name} or {path} stands for */

    /* These last until the handler returns, or until the end if the response is streamed. */
    td_context context;
    td_arena plans;               /* the context's arena */
    const td_tensor_set *sets[2]; /* of the model, as stored and dequantized; NULL until needed */
    td_reader reader;
    const td_view *streamed; /* or NULL */
    td_pacer pacer;

    td_ticket ticket;
    uint64_t text_memory; /* the part of the ticket that is for the text of a JSON response */
    _Atomic uint64_t next_cancel_check_ms;

    unsigned status;
    struct MHD_Response *response;
    td_buffer headers, error_headers; /* name, NUL, value, NUL, and so on */
    td_transfer transfer;

    td_status error;   /* that the response reports */
    unsigned s3_error; /* a td_s3_error, which makes that more exact */
    uint64_t response_bytes, delivered_before, began_us, responded_us;
    td_arena arena;
};

/* Sets up the rest of a request, given its service and connection. */
void td_request_init(td_request *request);
/* Frees what the handler planned. It must come before the handler runs again. */
void td_request_drop_plans(td_request *request);
/* Releases all that the request holds, but not the struct. */
void td_request_free(td_request *request);

/* ---- Headers and parameters ---- */

/* NULL when it is absent. */
const char *td_request_header(const td_request *request, const char *name);

/* From the Authorization header, or else from a form: see RFC 6750, sections 2.1 and 2.2. `data` is
 * NULL when there is none. */
td_text td_request_bearer(td_request *request);

/* All of the query, from the request's arena. */
td_status td_request_decode_query(td_params *query, td_request *request, td_error *err);
/* Decodes the query, and checks it against the route's lists of parameters. */
td_status td_request_read_params(td_request *request, td_error *err);
/* `data` is NULL when it is absent. */
td_text td_params_get(const td_params *params, const char *key);

/* All the values of a parameter that may be repeated, from the request's arena. */
td_status td_request_values(const char ***values, size_t *count, td_request *request,
                            const char *key, td_error *err);

static inline td_text td_request_param(const td_request *request, const char *key)
{
    return td_params_get(&request->params, key);
}

/* The result is terminated. Fails on a '%' that two hexadecimal digits do not follow. */
td_status td_percent_decode(td_text *decoded, td_arena *arena, td_text encoded, td_error *err);
/* Leaves letters, digits, "-._~" and, if asked, slashes. */
void td_append_percent_encoded(td_buffer *out, td_text text, bool keeps_slashes);
/* The path that a proxy has taken off the URL, as X-Forwarded-Prefix gives it, made safe. */
void td_append_forwarded_prefix(td_buffer *url, const td_request *request);

/* ---- Limits. For work before the response, call td_context_admit on request->context. ---- */

/* Fails on a spare connection, which may not have tensors read. */
td_status td_request_check_connection(const td_request *request, td_error *err);
/* Makes the ticket hold exactly this, and waits if it must. */
td_status td_request_admit(td_request *request, td_need need, td_error *err);
/* malloc gives a block of this size pages of its own, which it moves without a copy. */
enum { TD_MAPPED_BYTES = 2 << 20 };

/* Call it as the text of a long JSON response grows. It admits the request for at least 1.5
 * times the length of the text. */
td_status td_request_admit_text(td_request *request, td_buffer *text, td_error *err);
/* For work that is not worth finishing in a shutdown: fails then, and once the client has left. */
td_status td_request_check_wanted(void *request, td_error *err);

/* ---- The response ---- */

/* For the response that is made next. A failure shows when it is made. */
void td_set_header(td_request *request, const char *name, const char *value);
/* For the response if it is an error, which drops the other headers. */
void td_set_error_header(td_request *request, const char *name, const char *value);
