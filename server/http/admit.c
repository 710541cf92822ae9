#include "server/http/admit.h"

#include <inttypes.h>
#include <poll.h>

/* A closed socket and a half-closed one look the same until something is sent, so both count. */
td_status td_request_heed(const td_request *request, td_error *err)
{
    if (request->service->draining)
        return td_fail(err, TD_NOT_READY, "the server is stopping; ask again once it is back");
    if (poll(&(struct pollfd){.fd = request->connection->socket, .events = POLLRDHUP}, 1, 0) > 0)
        return td_fail(err, TD_BAD_REQUEST,
                       "the work was dropped because the client closed its side of the "
                       "connection; keep it open until the answer comes");
    return TD_OK;
}

static td_status heed(void *request, td_error *err)
{
    return td_request_heed(request, err);
}

td_status td_admit(td_request *request, bool converts, uint64_t bytes, td_error *err)
{
    td_service *service = request->service;
    if (request->connection->is_spare)
        return td_fail(err, TD_OVERLOADED,
                       "all %" PRIu64 " connections are taken; try again, or have "
                       "--max-connections raised",
                       service->connections.max_regular);
    return bytes ? td_admission_enter(&service->admission, &request->ticket,
                                      &(td_need){converts, bytes, heed, request}, err)
                 : TD_OK;
}

bool td_memory_is_tight(const td_request *request, size_t chunk)
{
    td_service *service = request->service;
    return td_admission_usage_of(&service->admission).bytes + 2 * chunk >
           service->config->buffer_memory / 2;
}
