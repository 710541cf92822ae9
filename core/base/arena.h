/* Many small allocations that are freed together. Zeroed means empty. */
#pragma once

#include <stdbool.h>

#include "core/base/error.h"

typedef struct td_arena {
    struct td_arena_chunk *chunks;
    size_t used, size; /* of the newest chunk */
    bool failed;       /* some allocation returned NULL */
} td_arena;

/* Memory is 8-byte aligned, and zeroed by td_arena_alloc. All return NULL when there is none. */
void *td_arena_alloc(td_arena *arena, size_t size);
void *td_arena_copy(td_arena *arena, const void *bytes, size_t size);
char *td_arena_text(td_arena *arena, const char *text, size_t length);
TD_PRINTF(2, 3) char *td_arena_printf(td_arena *arena, const char *format, ...);
void td_arena_free(td_arena *arena);

static inline td_status td_arena_check(const td_arena *arena, td_error *err)
{
    return arena->failed ? td_fail_memory(err) : TD_OK;
}
