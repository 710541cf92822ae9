/* PyTorch's element types and sizes, and how a pickle refers to a storage. */
#pragma once

#include "core/formats/pytorch/pickle.h"

typedef struct td_torch_type {
    const char *name, *storage_class; /* without their module; newer types have no class */
    const char *dtype;                /* not in the dtype table, for quantized types */
    unsigned bytes;
} td_torch_type;

/* The type that a global such as torch.float32 or torch.FloatStorage names; NULL if unknown. */
const td_torch_type *td_torch_type_of(td_py global);

/* A whole number from 0 up; and a tuple of at most TD_MAX_RANK of them. */
td_status td_read_size(uint64_t *size, td_py value, td_error *err);
td_status td_read_sizes(uint64_t *sizes, size_t *count, td_py list, td_error *err);

/* The items of a storage's persistent id. Only legacy files have the last: None, or a tuple of a
 * key, an offset and a count. */
enum { TD_ID_TAG, TD_ID_CLASS, TD_ID_KEY, TD_ID_DEVICE, TD_ID_COUNT, TD_ID_VIEW };

static inline bool td_is_storage(td_py value)
{
    return value.kind == TD_PY_PERSISTENT &&
           td_text_is(td_py_text(td_py_item(value, TD_ID_TAG)), "storage");
}
