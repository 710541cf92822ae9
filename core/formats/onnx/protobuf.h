/* The protobuf wire format, read in place. A message is a series of fields:
 *
 *   | varint (number * 8 + wire type) | varint length, for TD_WIRE_BYTES | payload |
 *
 * A payload is skipped unless the caller reads it. An error is kept in the cursor and ends every
 * loop, so callers check once, with td_cursor_check. */
#pragma once

#include "core/formats/cursor.h"

typedef enum td_wire {
    TD_WIRE_VARINT = 0,
    TD_WIRE_FIXED64 = 1,
    TD_WIRE_BYTES = 2, /* text, a message or a packed run */
    TD_WIRE_FIXED32 = 5,
} td_wire;

enum { TD_MAX_VARINT_BYTES = 10 };

/* Bytes [start, end) of a file: a payload, or what is left of a message. */
typedef struct td_span {
    uint64_t start, end;
} td_span;

typedef struct td_field {
    uint32_t number; /* 0 when absent */
    td_wire wire;
    uint64_t value; /* of a varint; for the other wire types, the payload's length */
    td_span payload;
} td_field;

static inline uint64_t td_span_length(td_span span)
{
    return span.end - span.start;
}

static inline bool td_field_is(const td_field *field, uint32_t number, td_wire wire)
{
    return field->number == number && field->wire == wire;
}

/* Returns the varint's length; 0 if it is malformed or does not end within `bytes`. */
static inline size_t td_parse_varint(uint64_t *value, td_text bytes)
{
    *value = 0;
    for (size_t i = 0; i < bytes.length && i < TD_MAX_VARINT_BYTES; i++) {
        uint8_t byte = (uint8_t)bytes.data[i];
        *value |= (uint64_t)(byte & 0x7F) << (7 * i);
        if (byte < 0x80)
            return i + 1;
    }
    return 0;
}

/* The field that `bytes` starts with. Its payload counts from there, and may pass their end. */
bool td_parse_field(td_field *field, td_text bytes);

/* These read the next field, or the next varint of a packed run, and advance the span. */
bool td_next_field(td_field *field, td_cursor *in, td_span *message);
bool td_next_varint(uint64_t *value, td_cursor *in, td_span *run);

/* The last such field, which is the one that counts; zeroed if there is none. */
td_field td_find_field(td_cursor *in, td_span message, uint32_t number, td_wire wire);
/* Valid until the next call on the cursor. Empty after an error. */
td_text td_span_text(td_cursor *in, td_span span);
bool td_span_is(td_cursor *in, td_span span, const char *string);
