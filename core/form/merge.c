#include "core/form/merge.h"
#pragma GCC diagnostic ignored "-Wunused-parameter"
td_status td_set_merged(const td_tensor_set **set, const td_context *context,
                        const td_tensor_set *base, const td_lora *loras, size_t count,
                        td_error *err)
{
    return td_fail(err, TD_CANNOT_MERGE, "not written");
}
uint64_t td_merge_memory(const td_model *base, const td_model *adapter)
{
    return 0;
}
td_status td_merge_config(json_t *config, const td_tensor_set *base, const td_tensor_set *merged,
                          td_error *err)
{
    return TD_OK;
}
