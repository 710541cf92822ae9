#pragma once

#include "core/base/heap.h"

/* Memory that is kept from one call to the next. Zeroed means empty. */
typedef struct td_scratch {
    uint8_t *data;
    size_t size;
    td_heap *heap; /* to take it from while that has room; or NULL */
} td_scratch;

/* The contents are not kept when it grows. */
td_status td_scratch_reserve(td_scratch *scratch, size_t size, td_error *err);
void td_scratch_free(td_scratch *scratch);
