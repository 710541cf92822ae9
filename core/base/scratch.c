#include "core/base/scratch.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "core/base/util.h"

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20 };

/* malloc maps a large block afresh each time. Faulting that in 4 KiB at a time can cost more than
 * the work that it is for, so it asks for huge pages. */
static void *allocate(size_t size)
{
    if (size < HUGE_PAGE)
        return aligned_alloc(CACHE_LINE, size);
    void *data = aligned_alloc(HUGE_PAGE, td_ceil_div(size, HUGE_PAGE) * HUGE_PAGE);
    if (data)
        madvise(data, size / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return data;
}

td_status td_scratch_reserve(td_scratch *scratch, size_t size, td_error *err)
{
    if (scratch->data && size <= scratch->size)
        return TD_OK;
    td_scratch_free(scratch);
    scratch->size = td_ceil_div(td_max(size, 1), CACHE_LINE) * CACHE_LINE;
    scratch->data = scratch->heap ? td_heap_take(scratch->heap, scratch->size) : NULL;
    if (!scratch->data)
        scratch->data = allocate(scratch->size);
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
