/* Builds jansson's values from JSON text, within a memory budget. Use this, never json_load*: a
 * tree can take 80 times the size of its text, and jansson misreads text when memory runs out. */
#pragma once

#include <jansson.h>

#include "core/json/reader.h"

enum {
    /* A flag to add to jansson's. NaN, Infinity, a real that overflows and an integer of more than
     * 18 digits each become a string: a NUL, then the number as it was written. */
    TD_JSON_PYTHON_NUMBERS = 1 << 16,
    /* A budget for a few settings. No text of up to 64 KiB exceeds it. */
    TD_JSON_SMALL_BUDGET = 8 << 20,
};

typedef struct td_json_error {
    td_json_failure failure; /* TD_JSON_TOO_LARGE: the tree would exceed the budget */
    size_t line, offset;     /* from 1, and from 0 */
    char text[80];           /* "expected ',' or ']'" */
} td_json_error;

/* Fails only when out of memory. If the text is refused, *value is NULL and *error, unless NULL,
 * says why. `flags` are jansson's JSON_DECODE_ANY, JSON_DECODE_INT_AS_REAL, JSON_ALLOW_NUL and
 * JSON_REJECT_DUPLICATES. A tree of more than `budget` bytes is refused before any of it is built.
 */
td_status td_json_parse(json_t **value, td_json_error *error, td_text text, size_t flags,
                        size_t budget, td_error *err);

/* The most memory that td_json_parse can take for any text of this length, its result included. */
size_t td_json_parse_max_memory(size_t length, size_t budget);

/* The number's text, if the value is a string that TD_JSON_PYTHON_NUMBERS made; else NULL. */
const char *td_json_python_number(const json_t *value);
