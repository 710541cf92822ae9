#include "core/base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/util.h"

bool td_buffer_grow(td_buffer *buffer, size_t length)
{
    if (buffer->failed || length > SIZE_MAX / 4 - buffer->length) {
        buffer->failed = true;
        return false;
    }
    size_t capacity = td_max(buffer->length + length + 1, td_max(2 * buffer->capacity, 384));
    char *data = realloc(buffer->data, capacity);
    buffer->failed = !data;
    if (data) {
        buffer->data = data;
        buffer->capacity = capacity;
    }
    return data;
}

void td_buffer_printf(td_buffer *buffer, const char *format, ...)
{
    char small[256];
    va_list args;
    va_start(args, format);
    int length = vsnprintf(small, sizeof small, format, args);
    va_end(args);

    char *room = td_buffer_extend(buffer, length < 0 ? SIZE_MAX : (size_t)length);
    if (!room)
        return;
    if ((size_t)length < sizeof small) {
        memcpy(room, small, (size_t)length + 1);
        return;
    }
    va_start(args, format);
    vsnprintf(room, (size_t)length + 1, format, args);
    va_end(args);
}

void td_buffer_put_u64(td_buffer *buffer, uint64_t value)
{
    char digits[20], *first = digits + sizeof digits;
    do
        *--first = (char)('0' + value % 10);
    while (value /= 10);
    td_buffer_append(buffer, first, (size_t)(digits + sizeof digits - first));
}

void td_buffer_sort(td_buffer *buffer, size_t size, int compare(const void *, const void *))
{
    /* Most files list things in order already, and qsort would sort them again. */
    size_t at = size;
    while (at < buffer->length && compare(buffer->data + at - size, buffer->data + at) <= 0)
        at += size;
    if (at < buffer->length)
        qsort(buffer->data, buffer->length / size, size, compare);
}

void td_buffer_free(td_buffer *buffer)
{
    free(buffer->data);
    *buffer = (td_buffer){0};
}
