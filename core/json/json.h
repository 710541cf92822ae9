/* Writing JSON: jansson's values, appended to a buffer one at a time so that a long list never
 * exists as one tree. */
#pragma once

#include <jansson.h>

#include "core/base/text.h"

/* A JSON string of any bytes: what is not UTF-8 becomes U+FFFD. NULL without memory. */
json_t *td_json_text(td_text text);
/* The same for a C string; NULL gives JSON's null. */
json_t *td_json_string(const char *string);
json_t *td_json_shape(const uint64_t *shape, size_t ndim);

/* These add the value and return the container. Given NULL for either, or without memory, they
 * release the other and return NULL, so that a chain of them is checked once. */
json_t *td_json_with(json_t *object, const char *key, json_t *value);
json_t *td_json_push(json_t *list, json_t *value);

/* Appends the value and releases it. NULL, a failed construction, marks the buffer failed. */
void td_json_append(td_buffer *out, json_t *value);
/* Appends digits that read back as exactly this value, or "nan", "inf" or "-inf" in quotes. */
void td_json_append_float(td_buffer *out, double value);
