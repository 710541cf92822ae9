/* Counted text. Tensor names may hold any character, NUL included. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "core/base/buffer.h"

typedef struct td_text {
    const char *data;
    size_t length;
} td_text;

/* The arguments for "%.*s" in a message. Long text is cut, so that the rest of the message fits. */
#define TD_SHOW(text) (int)((text).length < 200 ? (text).length : 200), (text).data

static inline td_text td_text_of(const char *string)
{
    return (td_text){string, strlen(string)};
}

static inline td_text td_text_in(const td_buffer *buffer)
{
    return (td_text){td_buffer_text(buffer), buffer->length};
}

/* Compares byte by byte, like strcmp. */
static inline int td_text_compare(td_text a, td_text b)
{
    int order = memcmp(a.data, b.data, a.length < b.length ? a.length : b.length);
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

static inline bool td_text_is(td_text text, const char *string)
{
    return text.length == strlen(string) && memcmp(text.data, string, strlen(string)) == 0;
}

/* The list ends with NULL, or is NULL. */
static inline bool td_text_is_listed(td_text text, const char *const *list)
{
    while (list && *list && !td_text_is(text, *list))
        list++;
    return list && *list;
}

static inline bool td_starts_with(const char *string, const char *prefix)
{
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

static inline bool td_text_starts_with(td_text text, td_text prefix)
{
    return text.length >= prefix.length && memcmp(text.data, prefix.data, prefix.length) == 0;
}

/* The ending of a counted noun, as in "%zu tensor%s". */
static inline const char *td_plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

bool td_ends_with(const char *string, const char *suffix);
/* `globs` is a list of shell patterns, with spaces between them. */
bool td_matches_any(const char *string, const char *globs);

/* Moves the text before the next `separator` from `rest` to `field`. After the last field,
 * rest->data is NULL and this returns false; so "" has one field, and "a," two. */
bool td_text_next(td_text *field, td_text *rest, char separator);
td_text td_text_trim(td_text text);
/* Without the byte order mark that Windows puts before UTF-8. */
td_text td_text_skip_bom(td_text text);

/* Decimal digits only (td_parse_i64: after an optional sign). False on overflow. */
bool td_parse_u64(uint64_t *value, td_text text);
bool td_parse_i64(int64_t *value, td_text text);

/* -1 for anything but a hexadecimal digit. */
int td_hex_digit(int c);
/* Writes 2 * length digits and a NUL. */
void td_hex_encode(char *dst, const void *bytes, size_t length);

bool td_is_utf8(td_text text);
/* Appends text with U+FFFD in place of each byte that is not UTF-8. */
void td_append_utf8(td_buffer *out, td_text text);
void td_append_code_point(td_buffer *out, uint32_t code_point);
/* Appends text for a terminal or a log line, with control characters as \xNN. */
void td_append_printable(td_buffer *out, td_text text);
/* Appends "[2,3]". */
void td_append_shape(td_buffer *out, const uint64_t *shape, size_t ndim);
