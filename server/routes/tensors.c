/* The routes that describe tensors. */
#include "core/base/json.h"
#include "server/http/reply.h"
#include "server/routes/ask.h"
#include "server/routes/describe.h"
#include "server/routes/routes.h"

td_status td_route_tensors(td_request *request, td_error *err)
{
    const td_model *model = request->model;
    td_page page;
    TD_TRY(td_page_read_params(&page, request, err));
    td_page_begin(&page, "tensors");
    for (size_t i = 0; i < model->tensor_count; i++)
        if (td_page_admits(&page, td_tensor_name(&model->tensors[i])))
            td_json_append(&page.text, td_describe_tensor(model, &model->tensors[i]));
    td_page_end(&page);
    return td_reply_json_text(request, &page.text, err);
}

td_status td_route_tensor_info(td_request *request, td_error *err)
{
    const td_tensor *tensor;
    TD_TRY(td_model_find_tensor(&tensor, request->model, request->name, err));
    if (td_check_expectations(request, tensor, err) != TD_OK)
        return td_error_context(err, "tensor '%.*s'", TD_SHOW(request->name));
    return td_reply_json(request, td_describe_tensor(request->model, tensor), err);
}
