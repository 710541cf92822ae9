/* Compares td_json_parse with jansson's own parser. A unit test and a fuzzer share it. */
#pragma once

#include <stdlib.h>

#include "core/json/parse.h"

/* json_equal would overlook the order of keys and the sign of zero. */
static inline bool dumps_the_same(const json_t *a, const json_t *b)
{
    char *first = json_dumps(a, JSON_ENCODE_ANY), *second = json_dumps(b, JSON_ENCODE_ANY);
    bool same = first && second && strcmp(first, second) == 0;
    free(first);
    free(second);
    return same;
}

/* Whether both refuse the text, or both read the same value. */
static inline bool agrees_with_jansson(td_text text, size_t flags)
{
    json_t *got;
    td_error err;
    if (td_json_parse(&got, NULL, text, flags, SIZE_MAX, &err) != TD_OK)
        return false;
    /* jansson overlooks a raw NUL after a number or a literal, and knows no byte order mark. */
    text = td_text_skip_bom(text);
    json_t *want =
        memchr(text.data, 0, text.length) ? NULL : json_loadb(text.data, text.length, flags, NULL);
    bool agree = got && want ? dumps_the_same(got, want) : got == want;
    json_decref(got);
    json_decref(want);
    return agree;
}
