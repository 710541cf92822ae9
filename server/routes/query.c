#include "server/routes/query.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <strings.h>

#include "core/array/planes.h"
#include "core/hub/resolve.h"
#include "server/http/router.h"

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

static td_status find_model(td_model **other, const td_request *request, const char *key,
                            td_text name, td_error *err)
{
    if (td_resolve_model(other, request->snapshot, name, !request->rescanned, err) != TD_OK)
        return td_error_context(err, "%s", key);
    td_status status = td_model_verify(*other, err);
    if (status != TD_STALE_FILE && (*other)->code != TD_OK)
        status = td_fail(err, (*other)->code, "%s", (*other)->message);
    return status == TD_OK ? TD_OK : td_error_context(err, "%s '%.300s'", key, (*other)->id);
}

td_status td_find_other_model(td_model **other, const td_request *request, const char *key,
                              td_error *err)
{
    return find_model(other, request, key, td_request_param(request, key), err);
}

static bool has_form(const td_request *request)
{
    static const char *const keys[] = {"strip_prefix", "names",         "lora",
                                       "lora_scale",   "lora_revision", NULL};
    for (size_t i = 0; i < request->params.count; i++)
        if (td_text_is_listed(request->params.list[i].key, keys))
            return true;
    return false;
}

static td_status check_lora_revisions(const td_form *form, td_request *request, td_error *err)
{
    const char **revisions;
    size_t count;
    TD_TRY(td_request_values(&revisions, &count, request, "lora_revision", err));
    if (count && count != form->lora_count)
        return td_fail(err, TD_INVALID_PARAMETER, "give one lora_revision for each lora, or none");
    for (size_t i = 0; i < count; i++) {
        const td_model *lora = form->loras[i].model;
        if (strcmp(revisions[i], lora->revision) != 0)
            return td_fail(err, TD_MODEL_CHANGED,
                           "the revision of lora '%.300s' is now %s, not '%.100s'; start over with "
                           "the new one",
                           lora->id, lora->revision, revisions[i]);
    }
    return TD_OK;
}

td_status td_read_form(td_form *form, td_request *request, td_error *err)
{
    const char **loras, **scales;
    td_form_params params = {.strip_prefix = td_request_param(request, "strip_prefix"),
                             .names = td_request_param(request, "names")};
    TD_TRY(td_request_values(&loras, &params.lora_count, request, "lora", err));
    TD_TRY(td_request_values(&scales, &params.scale_count, request, "lora_scale", err));
    params.scales = scales;
    TD_TRY(td_form_parse(form, &params, err));
    for (size_t i = 0; i < form->lora_count; i++) {
        td_model *lora;
        TD_TRY(find_model(&lora, request, "lora", td_text_of(loras[i]), err));
        form->loras[i].model = lora;
    }
    TD_TRY(check_lora_revisions(form, request, err));
    /* A form rests on settings and on other tensors, so checking one tensor's file will not do. */
    return request->route->flags & TD_ROUTE_CHECKS_FILES ? td_model_verify(request->model, err)
                                                         : TD_OK;
}

td_status td_request_set(const td_tensor_set **set, td_request *request, bool dequantized,
                         td_error *err)
{
    if (!request->sets[dequantized]) {
        td_form form = {0};
        if (has_form(request))
            TD_TRY(td_read_form(&form, request, err));
        TD_TRY(td_set_in_form(set, &request->context, request->model, &form, dequantized, err));
        request->sets[dequantized] = *set;
    }
    *set = request->sets[dequantized];
    return TD_OK;
}

td_status td_find_entry(td_entry *entry, td_request *request, td_text name, bool wants_values,
                        td_error *err)
{
    const td_model *model = request->model;
    bool dequantized = wants_values;
    if (!has_form(request))
        dequantized = (wants_values || !td_model_tensor(model, name)) &&
                      td_may_need_dequantizing(model, name);
    const td_tensor_set *set;
    TD_TRY(td_request_set(&set, request, dequantized, err));
    return td_set_find(entry, set, name, err);
}

td_status td_read_device(td_device *device, const td_request *request, td_error *err)
{
    td_text text = td_request_param(request, "device");
    for (*device = 0; *device < TD_DEVICE_COUNT; ++*device)
        if (!text.data || strcasecmp(text.data, td_device_names[*device]) == 0)
            return td_pool_check_device(request->service->engine.pool, *device, err);
    return td_fail(err, TD_INVALID_PARAMETER, "device: '%.*s' is not one of auto, cpu and cuda",
                   TD_SHOW(text));
}

td_status td_read_selection(td_selection *selection, td_request *request, const td_params *params,
                            td_error *err)
{
    td_text slice = td_params_get(params, "slice"), rows = td_params_get(params, "rows");
    td_text shard = td_params_get(params, "shard"), axis = td_params_get(params, "axis");
    if ((selection->kind != TD_SELECT_ALL) + !!slice.data + !!rows.data + !!shard.data > 1)
        return td_fail(err, TD_INVALID_PARAMETER, "give at most one of slice, rows and shard");
    if (axis.data && !shard.data)
        return td_fail(err, TD_INVALID_PARAMETER, "axis needs shard, as in shard=3/8&axis=1");
    if (slice.data)
        return td_parse_slice(selection, slice, &request->plans, err);
    if (rows.data)
        return td_parse_rows(selection, rows, &request->plans, err);
    return shard.data ? td_parse_shard(selection, shard, axis, err) : TD_OK;
}

/* Whether the name is that of a packed weight's values, such as X.weight, and not of its codes. */
static bool is_logical_name(const td_entry *entry, td_text name)
{
    td_text stored = td_tensor_name(entry->stored);
    const char *dot = memrchr(stored.data, '.', stored.length);
    size_t length = dot ? (size_t)(stored.data + stored.length - dot - 1) : stored.length;
    return entry->weight &&
           (name.length < length || memcmp(name.data + name.length - length,
                                           stored.data + stored.length - length, length) != 0);
}

td_tensor td_tensor_as_named(const td_entry *entry, td_text name)
{
    td_tensor named = *entry->stored;
    named.name = name.data;
    named.name_length = (uint16_t)name.length;
    if (!entry->is_derived && !is_logical_name(entry, name))
        return named;
    named.shape = entry->shape;
    named.ndim = (uint8_t)entry->ndim;
    named.offset = TD_NO_OFFSET;
    if (entry->is_derived) {
        const td_dtype_info *type = &td_dtypes[entry->dtype];
        named.dtype = (uint8_t)entry->dtype;
        named.bytes =
            td_ceil_div(td_entry_elements(entry), type->block_elements) * type->block_bytes;
    }
    return named;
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

td_status td_check_expectations(const td_params *params, const td_tensor *tensor, td_error *err)
{
    td_text shape = td_params_get(params, "expect_shape");
    td_text elements = td_params_get(params, "expect_elements");
    td_text dtype = td_params_get(params, "expect_dtype");
    if (shape.data)
        TD_TRY(check_shape(shape, tensor, err));
    if (elements.data)
        TD_TRY(check_elements(elements, tensor, err));
    return dtype.data ? check_dtype(dtype, tensor, err) : TD_OK;
}

td_status td_read_query(td_entry *entry, td_query *query, td_request *request, td_text name,
                        const td_params *params, td_error *err)
{
    td_text dtype = td_params_get(params, "dtype"), plane = td_params_get(params, "plane");
    if (plane.data && dtype.data)
        return td_fail(err, TD_INVALID_PARAMETER, "a plane is sent as stored; leave dtype out");
    *query = (td_query){.reals_only = dtype.data && strcasecmp(dtype.data, "compute") == 0};
    if (dtype.data)
        query->dtype = query->reals_only ? td_compute_dtype(request->service, request->model)
                                         : td_dtype_by_name_any_case(dtype.data);
    bool converts = td_target_of(query->dtype) != TD_TARGET_COUNT;
    query->dtype = converts ? query->dtype : TD_DTYPE_UNKNOWN;
    TD_TRY(td_find_entry(entry, request, name, converts || plane.data, err));
    if (plane.data)
        TD_TRY(td_entry_to_plane(entry, plane, &request->plans, err));

    const td_tensor *stored = entry->stored;
    td_tensor named = td_tensor_as_named(entry, name);
    if (dtype.data && !converts && strcasecmp(dtype.data, td_tensor_dtype_name(&named)) != 0)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "dtype: '%.*s' is not one of f32, f16, bf16, f64, i64 and compute",
                       TD_SHOW(dtype));
    if (!converts && !entry->is_derived && is_logical_name(entry, name))
        return td_fail(err, TD_DTYPE_REQUIRED,
                       "it is stored packed, as '%.200s'; add dtype=f32, f16 or bf16 for its "
                       "values, or ask for that name",
                       stored->name);
    return td_check_expectations(params, &named, err);
}
