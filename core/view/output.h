/* An output is what a client asked of one entry of a tensor set: a selection of it, in some dtype.
 * Planning one composes its array, and so gives its length without reading its data. */
#pragma once

#include "core/array/selection.h"
#include "core/array/tensor_set.h"

typedef struct td_query {
    td_selection selection;
    td_dtype dtype;  /* TD_DTYPE_UNKNOWN: the entry's own */
    bool reals_only; /* integers and booleans keep theirs */
} td_query;

typedef struct td_output {
    td_text name;
    const td_array *array;
    const td_tensor *stored; /* as in td_entry */
    td_dtype source;         /* the entry's, or F32 for a tensor that only its importer can read */
} td_output;

/* The array lives as long as the context's arena and the entry's set. */
td_status td_output_plan(td_output *output, const td_context *context, const td_entry *entry,
                         const td_query *query, td_error *err);

static inline const char *td_output_dtype_name(const td_output *output)
{
    td_dtype dtype = output->array->dtype;
    return dtype == TD_DTYPE_UNKNOWN ? td_tensor_dtype_name(output->stored) : td_dtypes[dtype].name;
}
