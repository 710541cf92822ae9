#include "core/base/text.h"

#include <assert.h>
#include <fnmatch.h>

#include "core/base/util.h"

bool td_ends_with(const char *string, const char *suffix)
{
    size_t length = strlen(string), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(string + length - suffix_length, suffix) == 0;
}

bool td_matches_any(const char *string, const char *globs)
{
    char glob[64];
    for (const char *end; *globs; globs = end + (*end == ' ')) {
        end = strchrnul(globs, ' ');
        size_t length = (size_t)(end - globs);
        assert(length < sizeof glob);
        /* Most patterns start with a plain letter, and fail there. */
        if (!length || (*globs != *string && !strchr("*?[\\", *globs)))
            continue;
        memcpy(glob, globs, length);
        glob[length] = '\0';
        if (fnmatch(glob, string, 0) == 0)
            return true;
    }
    return false;
}

bool td_text_next(td_text *field, td_text *rest, char separator)
{
    if (!rest->data)
        return false;
    const char *end = memchr(rest->data, separator, rest->length);
    *field = (td_text){rest->data, end ? (size_t)(end - rest->data) : rest->length};
    *rest = end ? (td_text){end + 1, rest->length - field->length - 1} : (td_text){NULL, 0};
    return true;
}

static bool is_space(char c)
{
    return c == ' ' || c == '\t' || c == '\r' || c == '\n';
}

td_text td_text_trim(td_text text)
{
    while (text.length && is_space(text.data[0]))
        text = (td_text){text.data + 1, text.length - 1};
    while (text.length && is_space(text.data[text.length - 1]))
        text.length--;
    return text;
}

td_text td_text_skip_bom(td_text text)
{
    bool marked = text.length >= 3 && memcmp(text.data, "\xEF\xBB\xBF", 3) == 0;
    return marked ? (td_text){text.data + 3, text.length - 3} : text;
}

bool td_parse_u64(uint64_t *value, td_text text)
{
    *value = 0;
    for (size_t i = 0; i < text.length; i++) {
        unsigned digit = (unsigned)(text.data[i] - '0');
        if (digit > 9 || __builtin_mul_overflow(*value, 10, value) ||
            __builtin_add_overflow(*value, digit, value))
            return false;
    }
    return text.length > 0;
}

bool td_parse_i64(int64_t *value, td_text text)
{
    bool negative = text.length && text.data[0] == '-';
    if (negative || (text.length && text.data[0] == '+'))
        text = (td_text){text.data + 1, text.length - 1};
    uint64_t magnitude;
    if (!td_parse_u64(&magnitude, text) || magnitude > (uint64_t)INT64_MAX + negative)
        return false;
    *value = (int64_t)(negative ? 0 - magnitude : magnitude);
    return true;
}

int td_hex_digit(int c)
{
    if (c >= '0' && c <= '9')
        return c - '0';
    c |= 0x20;
    return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

void td_hex_encode(char *dst, const void *bytes, size_t length)
{
    const uint8_t *src = bytes;
    for (size_t i = 0; i < length; i++) {
        *dst++ = "0123456789abcdef"[src[i] >> 4];
        *dst++ = "0123456789abcdef"[src[i] & 15];
    }
    *dst = '\0';
}

/* The length of the character at text[at]; 0 if it is cut, overlong, a surrogate or too large. */
static size_t character_length(td_text text, size_t at)
{
    static const uint32_t smallest[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const uint8_t *bytes = (const uint8_t *)text.data + at;
    if (bytes[0] < 0x80)
        return 1;
    size_t length = bytes[0] >= 0xF0 ? 4 : bytes[0] >= 0xE0 ? 3 : 2;
    if (bytes[0] < 0xC0 || bytes[0] >= 0xF8 || length > text.length - at)
        return 0;

    uint32_t point = bytes[0] & (0x7Fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        point = point << 6 | (bytes[i] & 0x3Fu);
    }
    bool surrogate = point >= 0xD800 && point <= 0xDFFF;
    return point < smallest[length] || point > 0x10FFFF || surrogate ? 0 : length;
}

static bool is_ascii(td_text text)
{
    uint64_t seen = 0, word;
    size_t at = 0;
    for (; at + sizeof word <= text.length; at += sizeof word) {
        memcpy(&word, text.data + at, sizeof word);
        seen |= word;
    }
    for (; at < text.length; at++)
        seen |= (uint8_t)text.data[at];
    return !(seen & TD_EIGHT_OF(0x80));
}

static size_t valid_prefix(td_text text)
{
    size_t at = 0, step = 1;
    while (at < text.length && step)
        at += step = character_length(text, at);
    return at;
}

bool td_is_utf8(td_text text)
{
    return is_ascii(text) || valid_prefix(text) == text.length;
}

void td_append_utf8(td_buffer *out, td_text text)
{
    for (;;) {
        size_t valid = valid_prefix(text);
        td_buffer_append(out, text.data, valid);
        if (valid == text.length)
            return;
        td_append_code_point(out, 0xFFFD);
        text = (td_text){text.data + valid + 1, text.length - valid - 1};
    }
}

void td_append_code_point(td_buffer *out, uint32_t code_point)
{
    static const uint8_t lead[] = {[1] = 0, [2] = 0xC0, [3] = 0xE0, [4] = 0xF0};
    size_t length = code_point < 0x80 ? 1 : code_point < 0x800 ? 2 : code_point < 0x10000 ? 3 : 4;
    uint8_t bytes[4];
    for (size_t i = length - 1; i > 0; i--, code_point >>= 6)
        bytes[i] = (uint8_t)(0x80 | (code_point & 0x3F));
    bytes[0] = (uint8_t)(lead[length] | code_point);
    td_buffer_append(out, bytes, length);
}

void td_append_printable(td_buffer *out, td_text text)
{
    for (size_t at = 0; at < text.length;) {
        size_t length = character_length(text, at);
        const uint8_t *c = (const uint8_t *)text.data + at;
        if (!length || c[0] < 0x20 || c[0] == 0x7F || (c[0] == 0xC2 && c[1] < 0xA0)) {
            td_buffer_printf(out, "\\x%02x", c[0]);
            length = 1;
        } else {
            td_buffer_append(out, c, length);
        }
        at += length;
    }
}

void td_append_shape(td_buffer *out, const uint64_t *shape, size_t ndim)
{
    td_buffer_puts(out, "[");
    for (size_t axis = 0; axis < ndim; axis++) {
        td_buffer_append(out, ",", axis > 0);
        td_buffer_put_u64(out, shape[axis]);
    }
    td_buffer_puts(out, "]");
}
