#include "server/routes/long_work.h"

#include <fnmatch.h>

#include "core/base/clock.h"
#include "server/http/admit.h"
#include "server/http/response.h"

enum { LOOK_EVERY_MS = 100, WORK_BYTES = 2 * 1024 * 1024 };

typedef struct connection {
    const td_request *request;
    _Atomic uint64_t next_look_ms;
} connection;

/* Once a look has failed, no later one is skipped, and every task stops at its next chunk. */
static td_status heed_client(void *context, uint64_t bytes, td_error *err)
{
    (void)bytes;
    connection *c = context;
    uint64_t now = td_now_ms();
    if (now < c->next_look_ms)
        return TD_OK;
    TD_TRY(td_request_heed(c->request, err));
    c->next_look_ms = now + LOOK_EVERY_MS;
    return TD_OK;
}

td_status td_respond_after_work(td_request *request, td_answer_fn *answer, td_error *err)
{
    const td_service *service = request->service;
    TD_TRY(td_admit(request, true, WORK_BYTES, err));
    connection c = {request, td_now_ms() + LOOK_EVERY_MS};
    td_work work = {&service->engine, service->results, heed_client, &c};
    td_buffer text = {0};
    td_status status = answer(&text, request, &work, err);
    td_admission_leave(&request->service->admission, &request->ticket);
    if (status == TD_OK)
        return td_respond_json_text(request, &text, err);
    td_buffer_free(&text);
    return status;
}

bool td_request_matches(const td_request *request, const td_tensor *tensor)
{
    td_text glob = td_request_param(request, "match");
    return !glob.length || fnmatch(glob.data, tensor->name, 0) == 0;
}
