/* The JSON tokenizer: a pull reader that holds one key or value at a time. Its text lies in memory,
 * or arrives in pieces from a callback. A byte order mark at the start is skipped.
 *
 * The first error is kept. Every later call does nothing, and returns false or zero. */
#pragma once

#include "core/base/text.h"

typedef enum td_json_failure {
    TD_JSON_OK,
    TD_JSON_INVALID,
    TD_JSON_TOO_DEEP,
    TD_JSON_TOO_LARGE,
    TD_JSON_NO_MEMORY,
} td_json_failure;

typedef enum td_json_token {
    TD_JSON_OBJECT,
    TD_JSON_ARRAY,
    TD_JSON_STRING,
    TD_JSON_INTEGER, /* a number without a fraction or an exponent, of any size */
    TD_JSON_REAL,
    TD_JSON_TRUE,
    TD_JSON_FALSE,
    TD_JSON_NULL,
    TD_JSON_OTHER, /* not JSON, such as NaN or nothing at all; the caller accepts or rejects it */
} td_json_token;

/* Returns the next piece of the text, of at most `max` bytes, valid until the next call. An empty
 * piece ends the text. The first piece must not end within a byte order mark. */
typedef td_text td_json_refill_fn(void *source, uint64_t max);

typedef struct td_json_reader {
    const char *next, *end; /* the unread part of the current piece */
    uint64_t end_offset;    /* of `end` in the text */
    uint64_t unfetched;     /* bytes of the text after `end` */
    td_json_refill_fn *refill;
    void *source;

    bool at_first;  /* no member of the innermost object or array has been read */
    td_buffer text; /* the last key, string or word: terminated UTF-8, without escapes */
    size_t max_text;

    td_json_failure failure;
    uint64_t failure_offset;
    const char *expected; /* for TD_JSON_INVALID, what should have been there: "a value" */
} td_json_reader;

static inline uint64_t td_json_offset(const td_json_reader *json)
{
    return json->end_offset - (uint64_t)(json->end - json->next);
}

void td_json_reader_init(td_json_reader *json, td_text text);
/* The text has `length` bytes, and its first counts as byte `offset` in errors. A key, string or
 * word of more than `max_text` bytes is TD_JSON_TOO_LARGE. */
void td_json_reader_init_stream(td_json_reader *json, td_json_refill_fn *refill, void *source,
                                uint64_t offset, uint64_t length, size_t max_text);
void td_json_reader_free(td_json_reader *json);

/* Stop the reader at its position, unless it has failed already. */
void td_json_fail(td_json_reader *json, td_json_failure failure);
void td_json_expected(td_json_reader *json, const char *what);

/* Reads a whole string, number or word into json->text, or the bracket that opens an object or an
 * array. */
td_json_token td_json_read_token(td_json_reader *json);
/* Step to the next member or item, or return false after the last. A key is left in json->text. */
bool td_json_next_key(td_json_reader *json);
bool td_json_next_item(td_json_reader *json);
/* Fails unless only white space is left. */
void td_json_read_end(td_json_reader *json);

/* ---- For callers that know what must come next. Anything else is TD_JSON_INVALID. ---- */

/* The next byte that is not white space, or -1. */
int td_json_peek(td_json_reader *json);
/* Reads that byte if it is `c`. */
bool td_json_accept(td_json_reader *json, char c);
/* Reads '{' or '['. */
void td_json_enter(td_json_reader *json, char bracket);
/* Returns json->text. */
td_text td_json_read_string(td_json_reader *json);
/* Reads an array of unsigned integers, and returns how many it has, which may be more than `max`.
 */
size_t td_json_read_sizes(uint64_t *sizes, size_t max, td_json_reader *json);
