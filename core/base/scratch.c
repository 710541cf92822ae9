#include "core/base/scratch.h"

#include <stdlib.h>

#include "core/base/util.h"

enum { CACHE_LINE = 64 };

td_status td_scratch_reserve(td_scratch *scratch, size_t size, td_error *err)
{
    if (scratch->data && size <= scratch->size)
        return TD_OK;
    td_scratch_free(scratch);
    scratch->size = td_ceil_div(td_max(size, 1), CACHE_LINE) * CACHE_LINE;
    scratch->data = scratch->heap ? td_heap_take(scratch->heap, scratch->size) : NULL;
    if (!scratch->data)
        scratch->data = aligned_alloc(CACHE_LINE, scratch->size);
    return scratch->data ? TD_OK : td_fail_memory(err);
}

void td_scratch_free(td_scratch *scratch)
{
    if (scratch->heap && td_heap_holds(scratch->heap, scratch->data))
        td_heap_give_back(scratch->heap, scratch->data, scratch->size);
    else
        free(scratch->data);
    scratch->data = NULL;
}
