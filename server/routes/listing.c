#include "server/routes/listing.h"

#include <fnmatch.h>
#include <inttypes.h>

/* A cursor is this letter and the last name in hex: never empty, and safe in a URL as it is. */
enum { CURSOR_MARK = 'c' };

td_status td_cursor_parse(td_text *name, td_arena *arena, td_text cursor, td_error *err)
{
    char *bytes = td_arena_alloc(arena, cursor.length / 2 + 1);
    if (!bytes)
        return td_fail_memory(err);
    bool valid = cursor.data[0] == CURSOR_MARK && cursor.length % 2 == 1;
    for (size_t i = 0; valid && i < cursor.length / 2; i++) {
        int high = td_hex_digit(cursor.data[2 * i + 1]), low = td_hex_digit(cursor.data[2 * i + 2]);
        valid = high >= 0 && low >= 0;
        bytes[i] = (char)(high * 16 + low);
    }
    if (!valid)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "'%.*s' is not a cursor; pass the one that the previous page gave",
                       TD_SHOW(cursor));
    *name = (td_text){bytes, cursor.length / 2};
    return TD_OK;
}

void td_cursor_append(td_buffer *out, td_text name)
{
    td_buffer_printf(out, "%c", CURSOR_MARK);
    char *digits = td_buffer_extend(out, 2 * name.length);
    if (digits)
        td_hex_encode(digits, name.data, name.length);
}

td_status td_listing_read_params(td_listing *listing, td_request *request, td_error *err)
{
    td_text glob = td_request_param(request, "match"), limit = td_request_param(request, "limit");
    td_text after = td_request_param(request, "after");
    *listing = (td_listing){.glob = glob.length ? glob.data : NULL};
    if (limit.data && (!td_parse_u64(&listing->limit, limit) || listing->limit == 0))
        return td_fail(err, TD_INVALID_PARAMETER, "limit: '%.*s' is not a whole number above 0",
                       TD_SHOW(limit));
    if (after.length && td_cursor_parse(&listing->after, &request->arena, after, err) != TD_OK)
        return td_error_context(err, "after");
    return TD_OK;
}

void td_listing_begin(td_listing *listing, const char *key)
{
    td_buffer_printf(&listing->text, "{\"%s\":[", key);
}

bool td_listing_includes(td_listing *listing, td_text name)
{
    if (listing->glob && fnmatch(listing->glob, name.data, 0) != 0)
        return false;
    listing->total++;
    if (listing->after.data && td_text_compare(name, listing->after) <= 0)
        return false;
    if (listing->limit && listing->shown == listing->limit) {
        listing->has_more = true;
        return false;
    }
    td_buffer_puts(&listing->text, listing->shown++ ? ",\n" : "\n");
    listing->last_shown = name;
    return true;
}

void td_listing_end(td_listing *listing)
{
    td_buffer_printf(&listing->text, "\n],\"total\":%" PRIu64 ",\"next\":", listing->total);
    if (!listing->has_more) {
        td_buffer_puts(&listing->text, "null}");
        return;
    }
    td_buffer_puts(&listing->text, "\"");
    td_cursor_append(&listing->text, listing->last_shown);
    td_buffer_puts(&listing->text, "\"}");
}
