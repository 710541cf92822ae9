#include "server/routes/repo_file.h"

#include "server/http/send.h"

td_status td_send_repo_file(td_request *request, const td_repo_entry *entry, const char *tag,
                            td_error *err)
{
    request->model = td_model_ref((td_model *)entry->model);
    if (entry->model->code != TD_OK)
        return td_fail(err, TD_MODEL_CHANGED, "%s", entry->model->message);
    if (entry->file)
        return td_send_file(request, entry->file, tag, err);
    return td_send(
        request, (td_body){entry->converted, tag, .content_type = td_content_type_of(entry->path)},
        err);
}
