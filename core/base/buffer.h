/* A growing run of bytes, used for text and as an array. A failed allocation marks it and later
 * appends do nothing, so callers check once, with td_buffer_check. Zeroed means empty. */
#pragma once

#include <stdbool.h>
#include <string.h>

#include "core/base/error.h"

typedef struct td_buffer {
    char *data; /* NULL, or terminated by a NUL that `length` does not count */
    size_t length, capacity;
    bool failed;
} td_buffer;

#define TD_ITEMS(buffer, type) ((type *)(void *)(buffer)->data)
#define TD_ITEM_COUNT(buffer, type) ((buffer)->length / sizeof(type))

/* The slow half of td_buffer_extend: makes room for `length` more bytes. */
bool td_buffer_grow(td_buffer *buffer, size_t length);
TD_PRINTF(2, 3) void td_buffer_printf(td_buffer *buffer, const char *format, ...);
/* In decimal. It is several times as fast as printf. */
void td_buffer_put_u64(td_buffer *buffer, uint64_t value);
/* Sorts the buffer as an array of `size`-byte items. */
void td_buffer_sort(td_buffer *buffer, size_t size, int compare(const void *, const void *));
void td_buffer_free(td_buffer *buffer);

/* Lengthens the buffer and returns the new, uninitialised bytes; NULL on failure. */
static inline void *td_buffer_extend(td_buffer *buffer, size_t length)
{
    bool fits = buffer->data && !buffer->failed && length < buffer->capacity - buffer->length;
    if (!fits && !td_buffer_grow(buffer, length))
        return NULL;
    char *room = buffer->data + buffer->length;
    buffer->length += length;
    room[length] = '\0';
    return room;
}

static inline void td_buffer_append(td_buffer *buffer, const void *bytes, size_t length)
{
    void *room = td_buffer_extend(buffer, length);
    if (room && length)
        memcpy(room, bytes, length);
}

static inline void td_buffer_truncate(td_buffer *buffer, size_t length)
{
    if (length < buffer->length) {
        buffer->length = length;
        buffer->data[length] = '\0';
    }
}

static inline void td_buffer_puts(td_buffer *buffer, const char *text)
{
    td_buffer_append(buffer, text, strlen(text));
}

static inline const char *td_buffer_text(const td_buffer *buffer)
{
    return buffer->data ? buffer->data : "";
}

static inline td_status td_buffer_check(const td_buffer *buffer, td_error *err)
{
    return buffer->failed ? td_fail_memory(err) : TD_OK;
}
