#include "core/form/unquantized.h"
#pragma GCC diagnostic ignored "-Wunused-parameter"
td_status td_set_unquantized(const td_tensor_set **set, const td_context *context,
                             const td_tensor_set *from, td_error *err)
{
    *set = from;
    return TD_OK;
}
