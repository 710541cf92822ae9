#include "core/formats/pytorch/types.h"

#include "core/base/util.h"
#include "core/formats/limits.h"

static const td_torch_type types[] = {
    {"float32", "FloatStorage", "F32", 4},
    {"float16", "HalfStorage", "F16", 2},
    {"bfloat16", "BFloat16Storage", "BF16", 2},
    {"float64", "DoubleStorage", "F64", 8},
    {"int64", "LongStorage", "I64", 8},
    {"int32", "IntStorage", "I32", 4},
    {"int16", "ShortStorage", "I16", 2},
    {"int8", "CharStorage", "I8", 1},
    {"uint8", "ByteStorage", "U8", 1},
    {"uint8", "UntypedStorage", "U8", 1},
    {"bool", "BoolStorage", "BOOL", 1},
    {"complex64", "ComplexFloatStorage", "C64", 8},
    {"complex128", "ComplexDoubleStorage", "C128", 16},
    {"uint16", NULL, "U16", 2},
    {"uint32", NULL, "U32", 4},
    {"uint64", NULL, "U64", 8},
    {"float8_e4m3fn", NULL, "F8_E4M3", 1},
    {"float8_e5m2", NULL, "F8_E5M2", 1},
    {"float8_e4m3fnuz", NULL, "F8_E4M3FNUZ", 1},
    {"float8_e5m2fnuz", NULL, "F8_E5M2FNUZ", 1},
    {"float8_e8m0fnu", NULL, "F8_E8M0", 1},
    {"float4_e2m1fn_x2", NULL, "F4", 1},
    {"qint8", "QInt8Storage", "torch.qint8", 1},
    {"quint8", "QUInt8Storage", "torch.quint8", 1},
    {"qint32", "QInt32Storage", "torch.qint32", 4},
    {"quint4x2", "QUInt4x2Storage", "torch.quint4x2", 1},
    {"quint2x4", "QUInt2x4Storage", "torch.quint2x4", 1},
};

const td_torch_type *td_torch_type_of(td_py global)
{
    if (global.kind != TD_PY_GLOBAL || !td_starts_with(global.text, "torch."))
        return NULL;
    const char *name = strrchr(global.text, '.') + 1;
    for (const td_torch_type *type = types; type < types + TD_COUNT(types); type++)
        if (strcmp(name, type->name) == 0 ||
            (type->storage_class && strcmp(name, type->storage_class) == 0))
            return type;
    return NULL;
}

td_status td_read_size(uint64_t *size, td_py value, td_error *err)
{
    *size = (uint64_t)value.integer;
    if (value.kind != TD_PY_INT || value.integer < 0)
        return td_fail(err, TD_INVALID_MODEL,
                       "a size, stride or offset is not a whole number from 0 up" TD_CORRUPT);
    return TD_OK;
}

td_status td_read_sizes(uint64_t *sizes, size_t *count, td_py list, td_error *err)
{
    *count = td_py_count(list);
    if (list.kind != TD_PY_LIST)
        return td_fail(err, TD_INVALID_MODEL, "its shape or strides are no tuple" TD_CORRUPT);
    if (*count > TD_MAX_RANK)
        return td_fail_limit(err, "axes in a tensor", TD_MAX_RANK);
    for (size_t i = 0; i < *count; i++)
        TD_TRY(td_read_size(&sizes[i], td_py_item(list, i), err));
    return TD_OK;
}
