/* How requests went. Each count is by route, status or error code, so their number is bounded. */
#pragma once

#include <stdatomic.h>
#include <sys/socket.h>

#include "core/pool/pool.h"

typedef struct td_request td_request;

/* How one request went, for the counters and the access log. */
typedef struct td_request_record {
    size_t route; /* its row in the route table; the table's length if it fits none */
    unsigned status;
    td_status error;
    const char *error_code; /* NULL for TD_OK */
    bool is_whole;          /* the response was sent to its end */
    uint64_t bytes;         /* of its body that were sent */
    uint64_t first_byte_us, last_byte_us;

    /* Only for the log. The texts are the client's own, and may be NULL. */
    const struct sockaddr *peer;
    const char *token_name;
    const char *const *params; /* that its route accepts; or NULL */
    const char *method, *target, *version, *referer, *agent;
} td_request_record;

enum { TD_BUCKETS = 14, TD_HTTP_STATUS_LIMIT = 600 };

/* The upper bounds of all buckets but the last. */
extern const uint64_t td_bucket_us[TD_BUCKETS - 1];

typedef struct td_histogram {
    _Atomic uint64_t counts[TD_BUCKETS], sum_us; /* a request is in one bucket only */
} td_histogram;

typedef struct td_route_counters {
    td_histogram first_byte, last_byte;
    _Atomic uint64_t bytes, cut_short, by_status[TD_HTTP_STATUS_LIMIT];
} td_route_counters;

typedef struct td_counters {
    _Atomic uint64_t under_way, errors[TD_STATUS_COUNT], conversions[TD_DEVICE_COUNT];
    size_t route_count;
    td_route_counters routes[]; /* and one more, for requests that fit no route */
} td_counters;

/* Free it with free(). */
td_status td_counters_new(td_counters **counters, size_t route_count, td_error *err);

/* Just before the response is handed to libmicrohttpd. */
void td_count_response(td_request *request);
/* Once it has been sent, or given up. This also writes the access log. */
void td_count_request(const td_request *request, bool is_whole);
