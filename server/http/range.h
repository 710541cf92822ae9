/* Byte ranges and entity tags, as text. */
#pragma once

#include "core/base/text.h"

enum { TD_MAX_RANGES = 1024 };

typedef struct td_range {
    uint64_t first, length;
} td_range;

/* The range= parameter, which is never clamped: all of it lies within `length`, or it fails. */
td_status td_parse_range_param(td_range *range, td_text text, uint64_t length, td_error *err);

/* The Range header of RFC 9110: appends each satisfiable td_range, clamped. Appends none for a
 * header that is to be ignored. */
td_status td_parse_range_header(td_buffer *ranges, const char *header, uint64_t length,
                                td_error *err);

/* Whether If-Match or If-None-Match names this tag, which is in quotes. */
bool td_etag_listed(const char *header, const char *etag, bool weak_counts);
