/* One page of a list that is in byte order of name: match=, limit= and after=. */
#pragma once

#include "server/http/request.h"

typedef struct td_page {
    const char *glob; /* or NULL */
    td_text after;    /* `data` is NULL for the first page */
    uint64_t limit;   /* 0: none */

    td_buffer text;
    uint64_t total, shown;
    td_text last_shown;
    bool has_more;
} td_page;

td_status td_page_read_params(td_page *page, td_request *request, td_error *err);

/* Starts the text {"<key>":[ */
void td_page_begin(td_page *page, const char *key);
/* Counts a name, given in order and terminated. If true, the caller appends its item to the text.
 */
bool td_page_admits(td_page *page, td_text name);
/* Ends the text with "total" and "next". */
void td_page_end(td_page *page);
