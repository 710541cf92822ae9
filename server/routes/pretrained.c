/* All that a client needs to build a transformers model, and then to fetch its tensors. */
#include "core/hub/converted.h"
#include "server/http/response.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

/* An Ollama model's adapter is listed under the model's id. Without it, it is another model. */
static td_status check_own_adapter(td_request *request, td_error *err)
{
    const char *id = td_arena_printf(&request->arena, "%s/adapter", request->model->id);
    if (!id)
        return td_fail_memory(err);
    if (strcmp(request->model->format, "gguf") != 0 ||
        !td_snapshot_model(request->snapshot, td_text_of(id)))
        return TD_OK;
    return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                   "Ollama runs it with an adapter, which this would lack; give lora=%.300s", id);
}

td_status td_route_pretrained(td_request *request, td_error *err)
{
    td_text name = td_request_param(request, "dtype");
    td_dtype dtype = name.data ? td_dtype_by_name_any_case(name.data) : TD_DTYPE_UNKNOWN;
    if (name.data && dtype != TD_F32 && dtype != TD_F16 && dtype != TD_BF16)
        return td_fail(err, TD_INVALID_PARAMETER, "dtype: '%.*s' is not f32, f16 or bf16",
                       TD_SHOW(name));
    td_form form;
    TD_TRY(td_read_form(&form, request, err));
    if (!form.lora_count)
        TD_TRY(check_own_adapter(request, err));
    td_buffer text = {0};
    td_status status =
        td_converted_describe(&text, &request->context, request->model, &form, dtype, err);
    return td_respond_json_if(status, request, &text, err);
}
