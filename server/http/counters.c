#include "server/http/counters.h"

#include <stdlib.h>

const uint64_t td_bucket_us[TD_BUCKETS - 1] = {100,      300,      1000,     3000,    10000,
                                               30000,    100000,   300000,   1000000, 3000000,
                                               10000000, 60000000, 600000000};

td_status td_counters_new(td_counters **counters, size_t route_count, td_error *err)
{
    *counters = calloc(1, sizeof **counters + (route_count + 1) * sizeof(td_route_counters));
    if (!*counters)
        return td_fail_memory(err);
    (*counters)->route_count = route_count;
    return TD_OK;
}

static void observe(td_histogram *histogram, uint64_t us)
{
    size_t bucket = 0;
    while (bucket < TD_BUCKETS - 1 && us > td_bucket_us[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum_us += us;
}

void td_counters_add(td_counters *counters, const td_request_record *record)
{
    td_route_counters *route = &counters->routes[record->route];
    observe(&route->first_byte, record->first_byte_us);
    observe(&route->last_byte, record->last_byte_us);
    route->bytes += record->bytes;
    route->by_status[record->status]++;
    if (!record->is_whole)
        route->cut_short++;
    if (record->error != TD_OK)
        counters->errors[record->error]++;
}
