#include "core/formats/onnx/protobuf.h"

#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/limits.h"

enum { MAX_HEAD_BYTES = 2 * TD_MAX_VARINT_BYTES };

bool td_parse_field(td_field *field, td_text bytes)
{
    uint64_t tag;
    size_t at = td_parse_varint(&tag, bytes);
    if (!at || tag > UINT32_MAX || tag >> 3 == 0)
        return false;
    *field = (td_field){.number = (uint32_t)(tag >> 3), .wire = (td_wire)(tag & 7)};
    if (field->wire == TD_WIRE_FIXED32 || field->wire == TD_WIRE_FIXED64) {
        field->value = field->wire == TD_WIRE_FIXED32 ? 4 : 8;
        field->payload = (td_span){at, at + field->value};
        return true;
    }

    size_t varint_bytes =
        td_parse_varint(&field->value, (td_text){bytes.data + at, bytes.length - at});
    if (field->wire == TD_WIRE_VARINT) {
        field->payload = (td_span){at, at + varint_bytes};
        return varint_bytes > 0;
    }
    field->payload.start = at + varint_bytes;
    return field->wire == TD_WIRE_BYTES && varint_bytes &&
           td_add_size(&field->payload.end, field->payload.start, field->value);
}

static td_text peek_span(td_cursor *in, td_span span)
{
    td_seek(in, span.start);
    td_text bytes = td_cursor_peek(in, td_min(td_span_length(span), MAX_HEAD_BYTES));
    bytes.length = td_min(bytes.length, td_span_length(span));
    return bytes;
}

static bool fail_corrupt(td_cursor *in, uint64_t at)
{
    if (in->error.code == TD_OK)
        in->error.code = td_fail(&in->error, TD_INVALID_MODEL,
                                 "the protobuf field at byte %" PRIu64
                                 " is malformed or overruns its message" TD_CORRUPT,
                                 at);
    return false;
}

/* If the file ends within a tag or a length, it is completed with zeros, so that the error can say
 * how many bytes the file needs at least. */
static bool fail_field(td_cursor *in, td_span message, td_text head)
{
    char completed[MAX_HEAD_BYTES] = {0};
    memcpy(completed, head.data, td_min(head.length, sizeof completed));
    td_field field;
    if (in->error.code != TD_OK || message.end != td_cursor_size(in) ||
        !td_parse_field(&field, (td_text){completed, sizeof completed}))
        return fail_corrupt(in, message.start);
    in->error.code = td_fail_truncated(&in->error, message.end, message.start + field.payload.end);
    return false;
}

bool td_next_field(td_field *field, td_cursor *in, td_span *message)
{
    if (message->start == message->end)
        return false;
    td_text head = peek_span(in, *message);
    if (!td_parse_field(field, head) || field->payload.end > td_span_length(*message))
        return fail_field(in, *message, head);
    field->payload.start += message->start;
    message->start = field->payload.end += message->start;
    return true;
}

bool td_next_varint(uint64_t *value, td_cursor *in, td_span *run)
{
    if (run->start == run->end)
        return false;
    size_t varint_bytes = td_parse_varint(value, peek_span(in, *run));
    run->start += varint_bytes;
    return varint_bytes || fail_corrupt(in, run->start);
}

td_field td_find_field(td_cursor *in, td_span message, uint32_t number, td_wire wire)
{
    td_field found = {0};
    for (td_field field; td_next_field(&field, in, &message);)
        if (td_field_is(&field, number, wire))
            found = field;
    return found;
}

td_text td_span_text(td_cursor *in, td_span span)
{
    td_seek(in, span.start);
    const char *data = td_take_bytes(in, td_span_length(span));
    return data ? (td_text){data, td_span_length(span)} : td_text_of("");
}

bool td_span_is(td_cursor *in, td_span span, const char *string)
{
    return td_span_length(span) == strlen(string) && td_text_is(td_span_text(in, span), string);
}
