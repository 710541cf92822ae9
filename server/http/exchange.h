/* How one request went, for the counters and the access log. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

#include "core/base/error.h"

typedef struct td_request_record {
    size_t route; /* its row in the route table; the table's length if it fits none */
    unsigned status;
    td_status error;
    const char *error_code; /* NULL for TD_OK */
    bool is_whole;          /* the answer was sent to its end */
    uint64_t bytes;         /* of its body that were sent */
    uint64_t first_byte_us, last_byte_us;

    /* Only for the log. The texts are the client's own, and may be NULL. */
    const struct sockaddr *peer;
    const char *const *params; /* that its route takes; or NULL */
    const char *method, *target, *version, *referer, *agent;
} td_request_record;
