#include "core/form/gguf.h"
#pragma GCC diagnostic ignored "-Wunused-parameter"
td_status td_set_from_gguf(const td_tensor_set **set, const td_context *context,
                           const td_tensor_set *from, td_error *err)
{
    return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE, "not written");
}
td_status td_gguf_config(json_t **config, const td_context *context, const td_model *model,
                         td_error *err)
{
    return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE, "not written");
}
td_status td_gguf_side_files(const td_text_files **files, const td_context *context,
                             const td_model *model, td_error *err)
{
    return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE, "not written");
}
uint64_t td_gguf_memory(const td_model *model)
{
    return 0;
}
