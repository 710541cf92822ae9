/* The dtype table: what each stored type is called and how large it is. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/dtype_list.h"
#include "kernels/portable.h"

TD_BEGIN_C

#define TD_DTYPE_ENUM(ID, ...) TD_##ID,
typedef enum td_dtype {
    TD_DTYPE_UNKNOWN,
    TD_PLAIN_TYPES(TD_DTYPE_ENUM) TD_SUBBYTE_TYPES(TD_DTYPE_ENUM) TD_BLOCK_TYPES(TD_DTYPE_ENUM)
        TD_OPAQUE_TYPES(TD_DTYPE_ENUM) TD_DTYPE_COUNT
} td_dtype;
#undef TD_DTYPE_ENUM

typedef enum td_class {
    TD_CLASS_NONE,
    TD_CLASS_BOOL,
    TD_CLASS_UNSIGNED,
    TD_CLASS_SIGNED,
    TD_CLASS_FLOAT,
    TD_CLASS_COMPLEX,
    TD_CLASS_BLOCK,
} td_class;

enum { TD_MAX_BLOCK_ELEMENTS = 256 };

/* A "block" is the smallest run of elements that fills whole bytes: one element of F32, two of F4,
 * 256 of Q4_K. */
typedef struct td_dtype_info {
    const char *name;
    td_class type_class;
    uint32_t block_elements, block_bytes;
    int ggml_id;
    const char *npy_descr; /* NULL where NumPy has no such type */
} td_dtype_info;

extern const td_dtype_info td_dtypes[TD_DTYPE_COUNT];

/* These return TD_DTYPE_UNKNOWN when nothing matches. */
td_dtype td_dtype_by_name(const char *name);
td_dtype td_dtype_by_name_any_case(const char *name);
td_dtype td_dtype_by_ggml_id(uint32_t id);

/* Whether the values are real numbers: a float or a block type. */
static inline bool td_dtype_is_real(td_dtype dtype)
{
    td_class type_class = td_dtypes[dtype].type_class;
    return type_class == TD_CLASS_FLOAT || type_class == TD_CLASS_BLOCK;
}

TD_END_C
