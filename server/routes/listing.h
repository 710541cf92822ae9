/* One page of a list that is in byte order of name: match=, limit= and after=. */
#pragma once

#include "server/http/request.h"

typedef struct td_listing {
    const char *glob; /* or NULL */
    td_text after;    /* `data` is NULL for the first page */
    uint64_t limit;   /* 0: none */

    td_buffer text;
    uint64_t total, shown;
    td_text last_shown;
    bool has_more;
} td_listing;

/* A cursor stands for the last name of a page. The text that is parsed must not be empty. */
void td_cursor_append(td_buffer *out, td_text name);
td_status td_cursor_parse(td_text *name, td_arena *arena, td_text cursor, td_error *err);

td_status td_listing_read_params(td_listing *listing, td_request *request, td_error *err);

/* Starts the text {"<key>":[ */
void td_listing_begin(td_listing *listing, const char *key);
/* Counts a name, given in order and terminated. If true, the caller appends its item to the text.
 */
bool td_listing_includes(td_listing *listing, td_text name);
/* Ends the text with "total" and "next". */
void td_listing_end(td_listing *listing);
