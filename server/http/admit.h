/* What a request must pass before it may be heavy: the limits on connections, turns and memory. */
#pragma once

#include "server/http/request.h"

/* A request's body or its answer may have this many bytes without counting against any limit. */
enum { TD_SMALL_BYTES = 64 * 1024 };

/* For every answer that reads tensors. It may wait, and what it is given lasts until the answer
 * ends. With no bytes, only the connection is checked. */
td_status td_admit(td_request *request, bool converts, uint64_t bytes, td_error *err);
/* Whether a new answer should make do with a smaller chunk, to leave memory for others. */
bool td_memory_is_tight(const td_request *request, size_t chunk);

/* Fails once the client has left or the daemon is stopping. Any thread may ask. */
td_status td_request_heed(const td_request *request, td_error *err);
