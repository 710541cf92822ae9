#include "server/http/tally.h"

#include <stdlib.h>

const uint64_t td_bucket_us[TD_BUCKETS - 1] = {100,      300,      1000,     3000,    10000,
                                               30000,    100000,   300000,   1000000, 3000000,
                                               10000000, 60000000, 600000000};

td_status td_tally_new(td_tally **tally, size_t route_count, td_error *err)
{
    *tally = calloc(1, sizeof **tally + (route_count + 1) * sizeof(td_route_tally));
    if (!*tally)
        return td_fail_memory(err);
    (*tally)->route_count = route_count;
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

void td_tally_add(td_tally *tally, const td_exchange *exchange)
{
    td_route_tally *route = &tally->routes[exchange->route];
    observe(&route->first_byte, exchange->first_byte_us);
    observe(&route->last_byte, exchange->last_byte_us);
    route->bytes += exchange->bytes;
    route->by_status[exchange->status]++;
    if (!exchange->is_whole)
        route->cut_short++;
    if (exchange->error != TD_OK)
        tally->errors[exchange->error]++;
}
