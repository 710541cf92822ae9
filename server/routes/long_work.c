#include "server/routes/long_work.h"

#include <fnmatch.h>
#include <math.h>

#include "core/base/clock.h"
#include "core/json/json.h"
#include "server/http/response.h"

enum { WORK_BYTES = 2 * 1024 * 1024 }; /* a batch of results, and the chunks of plain tensors */

td_status td_respond_after_work(td_request *request, td_status run(td_long_work *, td_error *),
                                td_error *err)
{
    TD_TRY(td_context_admit(&request->context, true, WORK_BYTES, err));
    td_work work = {request->context.engine, {td_request_check_wanted, request}, td_now_ms(), NULL};
    td_long_work w = {request, work, .reader_memory = WORK_BYTES / 2};
    return td_respond_json_if(run(&w, err), request, &w.text, err);
}

/* This covers the request's own thread. The workers that help it are bounded by their number. */
td_status td_admit_subjects(td_long_work *w, const td_subject *subjects, size_t count,
                            td_error *err)
{
    uint64_t memory = 0;
    for (size_t i = 0; i < count; i++)
        memory += td_pass_memory(&w->work, &subjects[i]);
    if (memory > w->reader_memory) {
        TD_TRY(td_context_admit(&w->request->context, true, memory - w->reader_memory, err));
        w->reader_memory = memory;
    }
    return td_request_admit_text(w->request, &w->text, err);
}

bool td_request_matches(const td_request *request, td_text name)
{
    td_text glob = td_request_param(request, "match");
    return !glob.length || fnmatch(glob.data, name.data, 0) == 0;
}

void td_begin_item(td_buffer *text, td_text name)
{
    bool first = text->length && text->data[text->length - 1] == '[';
    td_buffer_puts(text, first ? "\n{\"name\":" : ",\n{\"name\":");
    td_json_append(text, td_json_text(name));
}

void td_append_figure(td_buffer *text, const char *key, double figure)
{
    td_buffer_printf(text, ",\"%s\":", key);
    if (isnan(figure))
        td_buffer_puts(text, "null");
    else
        td_json_append_float(text, figure);
}

void td_append_error(td_buffer *text, const td_error *error)
{
    td_buffer_puts(text, ",\"error\":");
    td_json_append(text, td_error_json(error->code, error->message));
}
