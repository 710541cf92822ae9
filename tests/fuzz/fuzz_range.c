/* The input is tried as a Range header, as range= and as a list of entity tags. */
#include <inttypes.h>
#include <stdio.h>

#include "core/base/util.h"
#include "server/http/range.h"
#include "tests/fuzz/fuzz.h"

static const char content[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
enum { CONTENT_BYTES = sizeof content - 1, FIRST_SEGMENT = 10 };

/* It lies within the whole, and written out plainly it means the same. */
static void check_range(td_range range, uint64_t length)
{
    REQUIRE(range.length && range.first < length && range.length <= length - range.first);
    char plain[48];
    snprintf(plain, sizeof plain, "%" PRIu64 "-%" PRIu64, range.first,
             range.first + range.length - 1);
    td_range again;
    td_error err;
    REQUIRE(td_parse_range_param(&again, td_text_of(plain), length, &err) == TD_OK);
    REQUIRE(again.first == range.first && again.length == range.length);
}

static void check_splice(const td_range *ranges, size_t count)
{
    td_arena arena = {0};
    td_view *whole, *parts;
    td_error err;
    td_buffer want = {0}, got = {0};
    REQUIRE(td_view_new(&whole, &arena, &err) == TD_OK &&
            td_view_new(&parts, &arena, &err) == TD_OK &&
            td_view_add_text(whole, (td_text){content, FIRST_SEGMENT}, &err) == TD_OK &&
            td_view_add_text(whole, td_text_of(content + FIRST_SEGMENT), &err) == TD_OK);
    for (size_t i = 0; i < count; i++) {
        const char *prefix = i % 2 ? "--" : "";
        REQUIRE(td_view_add_text(parts, td_text_of(prefix), &err) == TD_OK &&
                td_view_add_range(parts, whole, ranges[i].first, ranges[i].length, &err) == TD_OK);
        td_buffer_puts(&want, prefix);
        td_buffer_append(&want, content + ranges[i].first, ranges[i].length);
    }
    REQUIRE(parts->length == want.length && td_buffer_extend(&got, want.length));
    REQUIRE(td_view_read(got.data, parts, &(td_reader){0}, 0, got.length, &err) == TD_OK);
    REQUIRE(!td_text_compare(td_text_in(&got), td_text_in(&want)));
    td_arena_free(&arena);
    td_buffer_free(&want);
    td_buffer_free(&got);
}

static void try_header(const char *header, uint64_t length)
{
    td_buffer list = {0};
    td_error err = {0};
    td_status status = td_parse_range_header(&list, header, length, &err);
    size_t count = status == TD_OK ? TD_ITEM_COUNT(&list, td_range) : 0;
    REQUIRE((status == TD_OK || status == TD_RANGE_NOT_SATISFIABLE) && count <= TD_MAX_RANGES);
    for (size_t i = 0; i < count; i++)
        check_range(TD_ITEMS(&list, td_range)[i], length);
    if (count && length == CONTENT_BYTES)
        check_splice(TD_ITEMS(&list, td_range), count);
    td_buffer_free(&list);
}

static void try_param(const char *text, uint64_t length)
{
    td_range range;
    td_error err = {0};
    td_status status = td_parse_range_param(&range, td_text_of(text), length, &err);
    if (status != TD_OK)
        fuzz_require_refusal(status, &err);
    else if (text[0])
        check_range(range, length);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const uint64_t lengths[] = {0, 1, CONTENT_BYTES, INT64_MAX};
    td_arena arena = {0};
    const char *text = fuzz_text(&arena, data, size), *tag = "\"tag\"";
    for (size_t i = 0; i < TD_COUNT(lengths); i++) {
        try_header(text, lengths[i]);
        try_param(text, lengths[i]);
    }
    bool strong = td_etag_listed(text, tag, false), weak = td_etag_listed(text, tag, true);
    REQUIRE((weak || !strong) && (!weak || strstr(text, tag) || strchr(text, '*')));
    td_arena_free(&arena);
    return 0;
}
