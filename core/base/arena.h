/* Many small allocations that are freed together. Zeroed means empty. */
#pragma once

#include "core/base/buffer.h"

typedef struct td_arena {
    struct td_arena_chunk *chunks;
    struct td_arena_cleanup *cleanups;
    size_t used, size; /* of the newest chunk */
    uint64_t bytes;    /* of its chunks, and of whatever else it keeps alive */
    bool failed;       /* some allocation returned NULL */
} td_arena;

/* Memory is 8-byte aligned, and zeroed by td_arena_alloc. All return NULL when there is none. */
void *td_arena_alloc(td_arena *arena, size_t size);
void *td_arena_copy(td_arena *arena, const void *bytes, size_t size);
char *td_arena_text(td_arena *arena, const char *text, size_t length);
TD_PRINTF(2, 3) char *td_arena_printf(td_arena *arena, const char *format, ...);

/* Has td_arena_free call cleanup(object), latest first. If this fails, it has been called. */
td_status td_arena_defer(td_arena *arena, void cleanup(void *object), void *object, td_error *err);
/* Gives the arena ownership of the buffer's bytes without copying them, or frees them and fails.
 * The buffer can still be read, but must not be changed or freed. */
td_status td_arena_adopt(td_arena *arena, td_buffer *buffer, td_error *err);

void td_arena_free(td_arena *arena);

static inline td_status td_arena_check(const td_arena *arena, td_error *err)
{
    return arena->failed ? td_fail_memory(err) : TD_OK;
}
