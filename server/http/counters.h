/* Counts of requests. Each is by route, status or error code, so their number is bounded. */
#pragma once

#include <stdatomic.h>

#include "core/pool/pool.h"
#include "server/http/exchange.h"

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
void td_counters_add(td_counters *counters, const td_request_record *record);
