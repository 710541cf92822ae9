#include "kernels/dtype.h"

#include <string.h>
#include <strings.h>

#define PLAIN(ID, name, type_class, bytes, exact, ggml_id, descr) \
    [TD_##ID] = {#ID, type_class, 1, bytes, ggml_id, descr},
#define SUBBYTE(ID, name, type_class, elements, exact) \
    [TD_##ID] = {#ID, type_class, elements, 1, TD_NO_GGML_ID, NULL},
#define BLOCK(ID, name, elements, bytes, group, offsets, ggml_id) \
    [TD_##ID] = {#ID, TD_CLASS_BLOCK, elements, bytes, ggml_id, NULL},
#define OPAQUE(ID, type_class, elements, bytes, ggml_id, descr) \
    [TD_##ID] = {#ID, type_class, elements, bytes, ggml_id, descr},

const td_dtype_info td_dtypes[TD_DTYPE_COUNT] = {
    [TD_DTYPE_UNKNOWN] = {"unknown", TD_CLASS_NONE, 1, 1, TD_NO_GGML_ID, NULL},
    TD_PLAIN_TYPES(PLAIN) TD_SUBBYTE_TYPES(SUBBYTE) TD_BLOCK_TYPES(BLOCK) TD_OPAQUE_TYPES(OPAQUE)};

static td_dtype find_name(const char *name, int compare(const char *, const char *))
{
    for (td_dtype t = TD_DTYPE_UNKNOWN + 1; t < TD_DTYPE_COUNT; t++)
        if (compare(td_dtypes[t].name, name) == 0)
            return t;
    return TD_DTYPE_UNKNOWN;
}

td_dtype td_dtype_by_name(const char *name)
{
    return find_name(name, strcmp);
}

td_dtype td_dtype_by_name_any_case(const char *name)
{
    return find_name(name, strcasecmp);
}

td_dtype td_dtype_by_ggml_id(uint32_t id)
{
    for (td_dtype t = TD_DTYPE_UNKNOWN + 1; t < TD_DTYPE_COUNT; t++)
        if (td_dtypes[t].ggml_id == (int64_t)id)
            return t;
    return TD_DTYPE_UNKNOWN;
}
