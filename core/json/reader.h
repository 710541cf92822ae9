/* A pull reader of JSON over a cursor, for safetensors headers, shard indexes and manifests. As a
 * tree they would cost up to 75 times their size; this holds one string at a time.
 *
 * The first fault is kept, and every later call does nothing and returns false or zero. */
#pragma once

#include "core/formats/cursor.h"

typedef struct td_json_reader {
    td_cursor *in;
    const char *next, *end; /* unread bytes in the cursor's window */
    uint64_t unfetched;     /* bytes of the document after `end` */
    bool at_first;          /* no member of the innermost container has been read */
    td_buffer text;         /* the last key or string */
    td_error fault;
} td_json_reader;

/* The document is the next `length` bytes of the cursor. */
void td_json_reader_init(td_json_reader *json, td_cursor *in, uint64_t length);
/* The document is a whole text file, perhaps with a byte order mark. */
td_status td_json_reader_open_file(td_json_reader *json, td_cursor *in, td_error *err);
/* Checks that only white space is left, frees the reader, and returns its fault or else `status`.
 */
td_status td_json_reader_end(td_json_reader *json, td_status status, td_error *err);

/* The first byte of the next value, or -1. */
int td_json_peek(td_json_reader *json);
/* Reads '{' or '['. */
void td_json_enter(td_json_reader *json, char bracket);
/* Step to the next member or item; false after the last. td_json_next_key leaves the key in text.
 */
bool td_json_next_key(td_json_reader *json);
bool td_json_next_item(td_json_reader *json);

/* Valid until the next key or string. Always UTF-8, and terminated. */
td_text td_json_read_string(td_json_reader *json);
/* Reads an array of whole numbers, and returns how many it has, which may be more than `room`. */
size_t td_json_read_sizes(uint64_t *sizes, size_t room, td_json_reader *json);
/* Reads any value, and reports it to `out` unless that is NULL. */
void td_json_read_value(td_json_reader *json, td_meta *out);
