#include "server/http/range.h"

#include <inttypes.h>
#include <strings.h>

#include "core/base/util.h"

/* "first-last", "first-" or "-suffix". */
typedef struct spec {
    bool has_first, has_last;
    uint64_t first, last;
} spec;

/* A number too large for 64 bits is still well-formed, and lies past any end. */
static bool parse_position(uint64_t *position, td_text digits)
{
    for (size_t i = 0; i < digits.length; i++)
        if (digits.data[i] < '0' || digits.data[i] > '9')
            return false;
    if (!td_parse_u64(position, digits))
        *position = UINT64_MAX;
    return true;
}

static bool parse_spec(spec *s, td_text text)
{
    td_text first, last = text;
    if (!td_text_next(&first, &last, '-') || !last.data)
        return false;
    s->has_first = first.length > 0;
    s->has_last = last.length > 0;
    return (s->has_first || s->has_last) && parse_position(&s->first, first) &&
           parse_position(&s->last, last) && (!s->has_first || s->first <= s->last);
}

/* The length is 0 when the spec selects no bytes. */
static td_range clamp(const spec *s, uint64_t length)
{
    if (!s->has_first)
        return (td_range){length - td_min(s->last, length), td_min(s->last, length)};
    if (s->first >= length)
        return (td_range){0, 0};
    return (td_range){s->first, td_min(s->last, length - 1) - s->first + 1};
}

td_status td_parse_range_param(td_range *range, td_text text, uint64_t length, td_error *err)
{
    *range = (td_range){0, length};
    if (!text.length)
        return TD_OK;
    spec s;
    if (!parse_spec(&s, text))
        return td_fail(err, TD_INVALID_PARAMETER,
                       "range: '%.*s' is not FIRST-LAST, FIRST- or -COUNT, such as range=0-1023",
                       TD_SHOW(text));
    *range = clamp(&s, length);
    if (!range->length || (s.has_last && (s.has_first ? s.last >= length : s.last > length)))
        return td_fail(err, TD_OUT_OF_BOUNDS,
                       "range=%.*s is out of bounds: the result has %" PRIu64
                       " bytes, and both ends are included",
                       TD_SHOW(text), length);
    return TD_OK;
}

td_status td_parse_range_header(td_buffer *ranges, const char *header, uint64_t length,
                                td_error *err)
{
    static const char unit[] = "bytes=";
    if (strncasecmp(header, unit, strlen(unit)) != 0)
        return TD_OK;

    for (td_text text, rest = td_text_of(header + strlen(unit)); td_text_next(&text, &rest, ',');) {
        text = td_text_trim(text);
        spec s;
        if (!text.length)
            continue;
        if (!parse_spec(&s, text))
            return td_fail(err, TD_RANGE_NOT_SATISFIABLE,
                           "Range: '%.*s' is malformed; write it as bytes=0-1023", TD_SHOW(text));
        if (!length && !s.has_first && s.last) /* satisfiable, but a 206 cannot be empty */
            return TD_OK;
        td_range range = clamp(&s, length);
        if (range.length)
            td_buffer_append(ranges, &range, sizeof range);
        if (TD_ITEM_COUNT(ranges, td_range) > TD_MAX_RANGES)
            return td_fail(err, TD_RANGE_NOT_SATISFIABLE,
                           "Range is limited to %d ranges; ask in several requests", TD_MAX_RANGES);
    }
    TD_TRY(td_buffer_check(ranges, err));
    if (!ranges->length)
        return td_fail(err, TD_RANGE_NOT_SATISFIABLE,
                       "no range starts within the result, which has %" PRIu64 " bytes", length);
    return TD_OK;
}

bool td_etag_listed(const char *header, const char *etag, bool weak_counts)
{
    for (td_text tag, rest = td_text_of(header); td_text_next(&tag, &rest, ',');) {
        tag = td_text_trim(tag);
        if (weak_counts && tag.length > 2 && memcmp(tag.data, "W/", 2) == 0)
            tag = (td_text){tag.data + 2, tag.length - 2};
        if (td_text_is(tag, "*") || td_text_is(tag, etag))
            return true;
    }
    return false;
}
