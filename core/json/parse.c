/* jansson reports a failed allocation as a syntax error. Worse, when its token buffer cannot grow
 * it drops a character and goes on, to a wrong value, an overrun or a failed assertion. So a parse
 * sets aside a block that could hold any token. The first allocation that fails gets that block,
 * and the input ends there. */
#include "core/json/parse.h"

#include <stdlib.h>

enum { FIRST_TOKEN_BUFFER = 16 }; /* it doubles from here */

static _Thread_local struct {
    td_text rest;
    void *spare;
    size_t spare_size;
    bool starved;
} parse;

static void *allocate(size_t size)
{
    void *memory = malloc(size);
    if (memory)
        return memory;
    parse.starved = true;
    if (size <= parse.spare_size) {
        memory = parse.spare;
        parse.spare = NULL;
    }
    return memory;
}

__attribute__((constructor)) static void watch_allocations(void)
{
    json_set_alloc_funcs(allocate, free);
}

/* A byte at a time, so that jansson has nothing in hand when the input ends early. */
static size_t feed(void *dst, size_t room, void *unused)
{
    (void)room, (void)unused;
    if (parse.starved || !parse.rest.length)
        return 0;
    *(char *)dst = *parse.rest.data++;
    parse.rest.length--;
    return 1;
}

td_status td_json_parse(json_t **value, json_error_t *fault, td_text text, size_t flags,
                        td_error *err)
{
    *value = NULL;
    parse.rest = text;
    parse.starved = false;
    parse.spare_size = 2 * (text.length + FIRST_TOKEN_BUFFER);
    parse.spare = malloc(parse.spare_size);
    if (!parse.spare)
        return td_fail_memory(err);

    json_t *parsed = json_load_callback(feed, NULL, flags, fault);
    free(parse.spare);
    parse.spare = NULL;
    if (parse.starved) {
        json_decref(parsed);
        return td_fail_memory(err);
    }
    *value = parsed;
    return TD_OK;
}
