#include "core/formats/npy_header.h"

#include <stdio.h>

#include "core/formats/limits.h"
#include "kernels/number.h"

enum { MAGIC_BYTES = 6, MAX_HEADER_BYTES = 1 << 20 };

typedef struct scanner {
    const char *at, *end;
} scanner;

bool td_is_npy(td_text head)
{
    return head.length >= MAGIC_BYTES && memcmp(head.data, "\x93NUMPY", MAGIC_BYTES) == 0;
}

td_status td_npy_read_prefix(td_npy_header *header, td_text prefix, td_error *err)
{
    if (prefix.length < TD_NPY_PREFIX_BYTES)
        return td_fail(err, TD_INVALID_MODEL,
                       "it is truncated: %zu bytes cannot hold an npy header; download it again",
                       prefix.length);
    if (!td_is_npy(prefix))
        return td_fail(err, TD_INVALID_MODEL,
                       "this is not an npy file: it lacks the magic bytes; download it again, or "
                       "write it with numpy.save");
    uint8_t version = (uint8_t)prefix.data[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return td_fail(err, TD_INVALID_MODEL,
                       "npy version %u is unknown: 1 to 3 are read; update tensord, or download "
                       "the file again",
                       version);
    size_t length = version == 1 ? td_load_u16(prefix.data + 8) : td_load_u32(prefix.data + 8);
    if (length > MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes in an npy header", MAX_HEADER_BYTES);
    *header = (td_npy_header){.version = version, .text_start = version == 1 ? 10 : 12};
    header->data_start = header->text_start + length;
    return TD_OK;
}

/* The next character that is not white space; NUL at the end. */
static char peek(scanner *s)
{
    while (s->at < s->end && *s->at && strchr(" \t\r\n", *s->at))
        s->at++;
    return (char)(s->at < s->end ? *s->at : '\0');
}

static bool take(scanner *s, const char *token)
{
    size_t length = strlen(token);
    if (!peek(s) || length > (size_t)(s->end - s->at) || memcmp(s->at, token, length) != 0)
        return false;
    s->at += length;
    return true;
}

/* Escapes are left as they stand: only the names of fields have any. */
static bool take_string(td_text *text, scanner *s)
{
    take(s, "u"); /* Python 2 */
    char quote = peek(s);
    if (quote != '\'' && quote != '"')
        return false;
    text->data = ++s->at;
    while (s->at < s->end && *s->at != quote)
        s->at += *s->at == '\\' && s->end - s->at > 1 ? 2 : 1;
    text->length = (size_t)(s->at - text->data);
    return take(s, (const char[]){quote, '\0'});
}

static bool skip_list(scanner *s)
{
    td_text unused;
    size_t depth = 0;
    for (char c; (c = peek(s));) {
        if (c == '\'' || c == '"') {
            take_string(&unused, s);
            continue;
        }
        s->at++;
        depth += c == '[';
        if (c == ']' && --depth == 0)
            return true;
    }
    return false;
}

static bool take_descr(td_npy_header *header, scanner *s)
{
    td_text descr = td_text_of("structured");
    if (!(peek(s) == '[' ? skip_list(s) : take_string(&descr, s)) ||
        memchr(descr.data, '\0', descr.length))
        return false;
    return snprintf(header->descr, sizeof header->descr, "%.*s", TD_SHOW(descr)) > 0;
}

static bool take_order(td_npy_header *header, scanner *s)
{
    header->fortran_order = take(s, "True");
    return header->fortran_order || take(s, "False");
}

/* Counts every axis, even those that it has no room for. */
static bool take_shape(td_npy_header *header, scanner *s)
{
    if (!take(s, "("))
        return false;
    for (header->ndim = 0; !take(s, ")"); header->ndim++) {
        td_text digits = {s->at, 0};
        for (; s->at < s->end && *s->at >= '0' && *s->at <= '9'; s->at++)
            digits.length++;
        uint64_t size;
        take(s, "L"); /* Python 2 */
        if (!td_parse_u64(&size, digits) || (!take(s, ",") && peek(s) != ')'))
            return false;
        if (header->ndim < TD_MAX_RANK)
            header->shape[header->ndim] = size;
    }
    return true;
}

static bool take_dict(td_npy_header *header, scanner *s)
{
    unsigned descrs = 0, orders = 0, shapes = 0;
    if (!take(s, "{"))
        return false;
    while (!take(s, "}")) {
        td_text key;
        if (!take_string(&key, s) || !take(s, ":"))
            return false;
        bool taken = td_text_is(key, "descr")           ? !descrs++ && take_descr(header, s)
                     : td_text_is(key, "fortran_order") ? !orders++ && take_order(header, s)
                     : td_text_is(key, "shape")         ? !shapes++ && take_shape(header, s)
                                                        : false;
        if (!taken || (!take(s, ",") && peek(s) != '}'))
            return false;
    }
    return descrs && orders && shapes && !peek(s);
}

td_status td_npy_read_dict(td_npy_header *header, const char *bytes, td_error *err)
{
    if (!take_dict(header, &(scanner){bytes + header->text_start, bytes + header->data_start}))
        return td_fail(err, TD_INVALID_MODEL,
                       "its npy header is not a dict of descr, fortran_order and shape" TD_CORRUPT);
    if (header->ndim > TD_MAX_RANK)
        return td_fail_limit(err, "axes in a tensor", TD_MAX_RANK);
    return TD_OK;
}
