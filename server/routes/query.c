#include "server/routes/query.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <strings.h>

td_dtype td_compute_dtype(const td_service *service, const td_model *model)
{
    const td_buffer *rules = &service->config->compute_dtype_for;
    for (size_t i = 0; model && i < TD_ITEM_COUNT(rules, td_dtype_rule); i++)
        if (fnmatch(TD_ITEMS(rules, td_dtype_rule)[i].glob, model->id, 0) == 0)
            return TD_ITEMS(rules, td_dtype_rule)[i].dtype;
    if (service->config->compute_dtype != TD_DTYPE_UNKNOWN)
        return service->config->compute_dtype;
    return td_pool_accelerator(service->engine.pool) ? TD_F16 : TD_F32;
}

static td_status read_dtype(td_query *query, const td_request *request, const td_tensor *tensor,
                            td_error *err)
{
    td_text text = td_request_param(request, "dtype");
    if (!text.data)
        return TD_OK;
    query->reals_only = strcasecmp(text.data, "compute") == 0;
    query->dtype = query->reals_only ? td_compute_dtype(request->service, request->model)
                                     : td_dtype_by_name_any_case(text.data);
    if (td_target_of(query->dtype) != TD_TARGET_COUNT)
        return TD_OK;
    query->dtype = TD_DTYPE_UNKNOWN;
    if (strcasecmp(text.data, td_tensor_dtype_name(tensor)) == 0)
        return TD_OK;
    return td_fail(err, TD_INVALID_PARAMETER,
                   "dtype: '%.*s' is not one of f32, f16, bf16, f64, i64 and compute",
                   TD_SHOW(text));
}

td_status td_read_device(td_device *device, const td_request *request, td_error *err)
{
    td_text text = td_request_param(request, "device");
    for (*device = 0; *device < TD_DEVICE_COUNT; ++*device)
        if (!text.data || strcasecmp(text.data, td_device_names[*device]) == 0)
            return TD_OK;
    return td_fail(err, TD_INVALID_PARAMETER, "device: '%.*s' is not one of auto, cpu and cuda",
                   TD_SHOW(text));
}

td_status td_read_ask(td_query *query, const td_request *request, const td_tensor *tensor,
                      td_error *err)
{
    *query = (td_query){.selector = {.slice = td_request_param(request, "slice"),
                                     .rows = td_request_param(request, "rows"),
                                     .shard = td_request_param(request, "shard"),
                                     .axis = td_request_param(request, "axis")}};
    TD_TRY(read_dtype(query, request, tensor, err));
    return td_read_device(&query->device, request, err);
}

td_status td_read_format(const td_writer **writer, const td_request *request, td_error *err)
{
    td_text text = td_request_param(request, "format");
    for (*writer = td_writers; (*writer)->name; ++*writer)
        if (!text.data || strcasecmp(text.data, (*writer)->name) == 0)
            return TD_OK;
    return td_fail(err, TD_INVALID_PARAMETER,
                   "format: '%.*s' is not one of raw, npy, safetensors and json", TD_SHOW(text));
}

static td_status check_shape(td_text expected, const td_tensor *tensor, td_error *err)
{
    td_text rest = expected; /* in brackets too, as X-Tensor-Shape has it */
    if (rest.length >= 2 && rest.data[0] == '[' && rest.data[rest.length - 1] == ']')
        rest = (td_text){rest.data + 1, rest.length - 2};
    size_t ndim = 0;
    bool equal = true;
    for (td_text field = {0}; (ndim || rest.length) && td_text_next(&field, &rest, ','); ndim++) {
        uint64_t size;
        if (!td_parse_u64(&size, td_text_trim(field)))
            return td_fail(err, TD_INVALID_PARAMETER,
                           "expect_shape: '%.*s' is not a list of sizes, such as 4096,4096",
                           TD_SHOW(expected));
        equal &= ndim < tensor->ndim && tensor->shape[ndim] == size;
    }
    if (equal && ndim == tensor->ndim)
        return TD_OK;
    td_buffer shape = {0};
    td_append_shape(&shape, tensor->shape, tensor->ndim);
    td_status status =
        td_fail(err, TD_EXPECTATION_FAILED, "its shape is %.400s, but expect_shape is %.*s",
                td_buffer_text(&shape), TD_SHOW(expected));
    td_buffer_free(&shape);
    return status;
}

static td_status check_elements(td_text expected, const td_tensor *tensor, td_error *err)
{
    uint64_t count;
    if (!td_parse_u64(&count, expected))
        return td_fail(err, TD_INVALID_PARAMETER, "expect_elements: '%.*s' is not a whole number",
                       TD_SHOW(expected));
    if (count != td_tensor_elements(tensor))
        return td_fail(err, TD_EXPECTATION_FAILED,
                       "it has %" PRIu64 " elements, but expect_elements is %" PRIu64,
                       td_tensor_elements(tensor), count);
    return TD_OK;
}

static td_status check_dtype(td_text expected, const td_tensor *tensor, td_error *err)
{
    const char *stored = td_tensor_dtype_name(tensor);
    if (strcasecmp(expected.data, stored) == 0)
        return TD_OK;
    if (td_dtype_by_name_any_case(expected.data) == TD_DTYPE_UNKNOWN)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "expect_dtype: '%.*s' is no dtype; this tensor's is spelled %s",
                       TD_SHOW(expected), stored);
    return td_fail(err, TD_EXPECTATION_FAILED, "it is stored as %s, but expect_dtype is %s", stored,
                   expected.data);
}

td_status td_check_expectations(const td_request *request, const td_tensor *tensor, td_error *err)
{
    td_text shape = td_request_param(request, "expect_shape");
    td_text elements = td_request_param(request, "expect_elements");
    td_text dtype = td_request_param(request, "expect_dtype");
    if (shape.data)
        TD_TRY(check_shape(shape, tensor, err));
    if (elements.data)
        TD_TRY(check_elements(elements, tensor, err));
    return dtype.data ? check_dtype(dtype, tensor, err) : TD_OK;
}

td_status td_find_asked_tensor(const td_tensor **tensor, td_query *query, td_request *request,
                               td_error *err)
{
    td_tensor named;
    TD_TRY(td_find_named(&named, tensor, request->model, request->name, err));
    TD_TRY(td_read_ask(query, request, *tensor, err));
    if (query->dtype == TD_DTYPE_UNKNOWN && td_tensor_order(&named, *tensor) != 0)
        return td_fail(err, TD_DTYPE_REQUIRED,
                       "it is stored packed, as '%.200s'; add dtype=f32, f16 or bf16 for its "
                       "values, or ask for that name",
                       (*tensor)->name);
    return td_check_expectations(request, &named, err);
}

td_status td_find_other_model(td_model **other, const td_request *request, const char *key,
                              td_error *err)
{
    if (td_snapshot_resolve(other, request->snapshot, td_request_param(request, key), err) != TD_OK)
        return td_error_context(err, "%s", key);
    td_status status = td_model_verify(*other, err);
    if (status != TD_STALE_FILE && (*other)->code != TD_OK)
        status = td_fail(err, (*other)->code, "%s", (*other)->message);
    return status == TD_OK ? TD_OK : td_error_context(err, "%s '%.300s'", key, (*other)->id);
}
