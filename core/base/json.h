/* Writing JSON: jansson's values, appended to a buffer one at a time so that a long list never
 * exists as one tree. */
#pragma once

#include <jansson.h>

#include "core/base/text.h"

/* A JSON string of any bytes: what is not UTF-8 becomes U+FFFD. NULL without memory. */
json_t *td_json_text(td_text text);
/* The same for a C string; NULL gives JSON's null. */
json_t *td_json_string(const char *string);
json_t *td_json_shape(const uint64_t *shape, size_t rank);

/* Appends the value and releases it. NULL, a failed construction, marks the buffer failed. */
void td_json_append(td_buffer *out, json_t *value);
/* Appends digits that read back as exactly this value, or "nan", "inf" or "-inf" in quotes. */
void td_json_append_float(td_buffer *out, double value);
