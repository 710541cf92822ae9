#include "core/base/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/base/util.h"

/* Chunks stay small because a catalog holds thousands of arenas, each with one chunk half used. */
enum { SMALLEST_CHUNK = 512, ALIGNMENT = 8 };
#ifdef __SANITIZE_ADDRESS__
enum {
    MAX_CHUNK_BYTES = 0
}; /* one chunk for each allocation, so that any overrun or failure can be detected */
#else
enum { MAX_CHUNK_BYTES = 8192 };
#endif

struct td_arena_chunk {
    struct td_arena_chunk *older;
    _Alignas(ALIGNMENT) char bytes[];
};

struct td_arena_cleanup {
    struct td_arena_cleanup *older;
    void (*call)(void *object);
    void *object;
};

static void *allocate(td_arena *arena, size_t size)
{
    if (size > SIZE_MAX / 2) {
        arena->failed = true;
        return NULL;
    }
    size = td_ceil_div(size, ALIGNMENT) * ALIGNMENT;
    if (!arena->chunks || size > arena->size - arena->used) {
        size_t room =
            td_max(size, td_min(td_max(2 * arena->size, SMALLEST_CHUNK), MAX_CHUNK_BYTES));
        struct td_arena_chunk *chunk = malloc(sizeof *chunk + room);
        if (!chunk) {
            arena->failed = true;
            return NULL;
        }
        chunk->older = arena->chunks;
        arena->chunks = chunk;
        arena->bytes += room;
        arena->size = room;
        arena->used = 0;
    }
    arena->used += size;
    return arena->chunks->bytes + arena->used - size;
}

void *td_arena_alloc(td_arena *arena, size_t size)
{
    void *memory = allocate(arena, size);
    return memory ? memset(memory, 0, size) : NULL;
}

void *td_arena_copy(td_arena *arena, const void *bytes, size_t size)
{
    void *memory = allocate(arena, size);
    return memory && size ? memcpy(memory, bytes, size) : memory;
}

char *td_arena_text(td_arena *arena, const char *text, size_t length)
{
    char *copy = allocate(arena, length + 1);
    if (!copy)
        return NULL;
    if (length)
        memcpy(copy, text, length);
    copy[length] = '\0';
    return copy;
}

char *td_arena_printf(td_arena *arena, const char *format, ...)
{
    char small[256];
    va_list args;
    va_start(args, format);
    int length = vsnprintf(small, sizeof small, format, args);
    va_end(args);
    if (length >= 0 && (size_t)length < sizeof small)
        return td_arena_text(arena, small, (size_t)length);

    char *text = allocate(arena, length < 0 ? SIZE_MAX : (size_t)length + 1);
    if (text) {
        va_start(args, format);
        vsnprintf(text, (size_t)length + 1, format, args);
        va_end(args);
    }
    return text;
}

td_status td_arena_defer(td_arena *arena, void cleanup(void *object), void *object, td_error *err)
{
    struct td_arena_cleanup *added = allocate(arena, sizeof *added);
    if (!added) {
        cleanup(object);
        return td_fail_memory(err);
    }
    *added = (struct td_arena_cleanup){arena->cleanups, cleanup, object};
    arena->cleanups = added;
    return TD_OK;
}

td_status td_arena_adopt(td_arena *arena, td_buffer *buffer, td_error *err)
{
    arena->bytes += buffer->length;
    TD_TRY(td_arena_defer(arena, free, buffer->data, err));
    return td_buffer_check(buffer, err);
}

void td_arena_free(td_arena *arena)
{
    for (const struct td_arena_cleanup *c = arena->cleanups; c; c = c->older)
        c->call(c->object);
    while (arena->chunks) {
        struct td_arena_chunk *older = arena->chunks->older;
        free(arena->chunks);
        arena->chunks = older;
    }
    *arena = (td_arena){0};
}
