/* The routes that send bytes: a tensor's, a whole model's, or a listed file's. */
#include <strings.h>

#include "core/export/export.h"
#include "core/export/writers.h"
#include "server/http/send.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

static td_status read_format(const td_writer **writer, const td_request *request, td_error *err)
{
    td_text text = td_request_param(request, "format");
    for (*writer = td_writers; (*writer)->name; ++*writer)
        if (!text.data || strcasecmp(text.data, (*writer)->name) == 0)
            return TD_OK;
    return td_fail(err, TD_INVALID_PARAMETER,
                   "format: '%.*s' is not one of raw, npy, safetensors and json", TD_SHOW(text));
}

static void set_tensor_headers(td_request *request, const td_output *output, const td_view *view)
{
    td_buffer shape = {0};
    td_append_shape(&shape, output->array->shape, output->array->ndim);
    td_set_header(request, "X-Tensor-Dtype", td_output_dtype_name(output));
    td_set_header(request, "X-Tensor-Shape", td_buffer_text(&shape));
    /* JSON is converted while it is written. For any other format, td_send names the device. */
    if (!view->cost.converts && td_array_cost(output->array).converts)
        td_set_header(request, "X-Tensor-Device", td_device_names[TD_DEVICE_CPU]);
    request->headers.failed |= shape.failed;
    td_buffer_free(&shape);
}

static td_status send_tensor(td_request *request, td_error *err)
{
    const td_writer *writer;
    td_entry entry;
    td_query query;
    td_output output;
    td_device device;
    TD_TRY(read_format(&writer, request, err));
    TD_TRY(td_read_device(&device, request, err));
    TD_TRY(td_read_query(&entry, &query, request, request->name, &request->params, err));
    TD_TRY(td_read_selection(&query.selection, request, &request->params, err));
    TD_TRY(td_output_plan(&output, &request->context, &entry, &query, err));

    /* The router does not check this route's files, so that only those that hold the tensor are
     * checked. */
    TD_TRY(td_stored_open_files(&request->reader.files, output.array, err));
    if (entry.weight)
        TD_TRY(td_weight_verify(entry.weight, entry.model, &request->reader.files, err));

    td_view *view;
    TD_TRY(td_view_new(&view, &request->plans, err));
    TD_TRY(writer->write(view, &request->context, output, err));
    set_tensor_headers(request, &output, view);
    return td_send(request, (td_body){view, NULL, writer->content_type, device}, err);
}

td_status td_route_tensor_bytes(td_request *request, td_error *err)
{
    td_status status = send_tensor(request, err);
    if (status == TD_OK || status == TD_TENSOR_NOT_FOUND)
        return status;
    return td_error_context(err, "tensor '%.*s'", TD_SHOW(request->name));
}

static td_status read_export(td_export *export, td_request *request, td_error *err)
{
    const char **splits;
    size_t split_count;
    TD_TRY(td_request_values(&splits, &split_count, request, "split", err));
    td_export_params params = {.format = td_request_param(request, "format"),
                               .dtype = td_request_param(request, "dtype"),
                               .match = td_request_param(request, "match"),
                               .shard = td_request_param(request, "shard"),
                               .plan = td_request_param(request, "plan"),
                               .splits = splits,
                               .split_count = split_count,
                               .compute_dtype = td_compute_dtype(request->service, request->model)};
    return td_export_parse(export, &params, &request->arena, err);
}

td_status td_route_export(td_request *request, td_error *err)
{
    td_export export;
    const td_tensor_set *set;
    const td_export_plan *plan;
    td_device device;
    TD_TRY(td_read_device(&device, request, err));
    TD_TRY(read_export(&export, request, err));
    TD_TRY(td_request_set(&set, request, td_export_dequantizes(&export), err));
    TD_TRY(td_export_get(&plan, &request->context, set, &export, err));
    /* The download route ends in a file's name, which the browser takes from the URL. */
    if (request->name.data)
        td_set_header(request, MHD_HTTP_HEADER_CONTENT_DISPOSITION, "attachment");
    return td_send(request, (td_body){plan->view, plan->tag, NULL, device}, err);
}

td_status td_route_file(td_request *request, td_error *err)
{
    const td_file *file;
    TD_TRY(td_model_find_file(&file, request->model, request->name, err));
    return td_send_file(request, file, NULL, err);
}
