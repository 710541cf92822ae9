/* The routes that send bytes: a tensor's, or a listed file's. */
#include "server/http/response.h"
#include "server/http/send.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

static td_status add_tensor_headers(td_request *request, const td_output *output, td_error *err)
{
    td_buffer shape = {0};
    td_append_shape(&shape, output->selection.shape, output->selection.ndim);
    td_set_header(request, "X-Tensor-Dtype", output->dtype_name);
    td_set_header(request, "X-Tensor-Shape", td_buffer_text(&shape));
    if (td_output_is_converted(output))
        td_set_header(request, "X-Tensor-Device", td_device_names[output->conversion.device]);
    td_status status = td_buffer_check(&shape, err);
    td_buffer_free(&shape);
    return status;
}

static td_status plan_tensor(td_view *view, td_hash *identity, const char **content_type,
                             td_request *request, td_error *err)
{
    const td_tensor *tensor;
    const td_writer *writer;
    const td_output *output;
    td_query query;
    TD_TRY(td_read_format(&writer, request, err));
    TD_TRY(td_find_asked_tensor(&tensor, &query, request, err));
    TD_TRY(td_view_plan(&output, view, tensor, &query, err));
    if (td_tensor_is_decoded(output->tensor))
        TD_TRY(td_weight_verify(td_weight_behind(output->tensor), request->model, err));
    TD_TRY(td_view_open_file(view, td_model_file_of(request->model, tensor), err));
    TD_TRY(writer->write(view, output, err));

    *content_type = writer->content_type;
    td_hash_field(identity, writer->name, strlen(writer->name));
    td_output_hash(identity, output);
    return add_tensor_headers(request, output, err);
}

td_status td_route_tensor_bytes(td_request *request, td_error *err)
{
    td_status status = td_send_view(request, plan_tensor, err);
    if (status == TD_OK || status == TD_TENSOR_NOT_FOUND)
        return status;
    return td_error_context(err, "tensor '%.*s'", TD_SHOW(request->name));
}

static td_status plan_file(td_view *view, td_hash *identity, const char **content_type,
                           td_request *request, td_error *err)
{
    const td_file *file;
    TD_TRY(td_model_find_file(&file, request->model, request->name, err));
    TD_TRY(td_view_open_file(view, file, err));
    if (td_ends_with(file->name, ".json"))
        *content_type = "application/json";
    td_hash_field(identity, "file", strlen("file"));
    td_hash_field(identity, file->name, strlen(file->name));
    return td_view_add_file(view, file, err);
}

td_status td_route_file(td_request *request, td_error *err)
{
    return td_send_view(request, plan_file, err);
}
