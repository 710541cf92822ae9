/* The input is what follows /models/ in a URL. */
#include "server/http/path.h"
#include "server/http/request.h"
#include "tests/fuzz/fuzz.h"

static bool is_word(const void *unused, td_text word)
{
    (void)unused;
    return td_text_is(word, "tensors") || td_text_is(word, "info") || td_text_is(word, "export");
}

static td_status split_path(td_model_path *split, const char *path, td_arena *arena, td_error *err)
{
    return td_split_model_path(split, path, fuzz_catalog(), true, is_word, NULL, arena, err);
}

/* Takes "/part" off the end of the path, where it must be. */
static void take_last(td_text *path, td_text part)
{
    if (!part.data)
        return;
    REQUIRE(part.length < path->length);
    path->length -= part.length + 1;
    REQUIRE(path->data[path->length] == '/' &&
            memcmp(path->data + path->length + 1, part.data, part.length) == 0);
}

static void check_nothing_is_lost(const td_model_path *split, const char *path, td_arena *arena)
{
    td_text rest;
    td_model *named;
    td_error err;
    REQUIRE(td_percent_decode(&rest, arena, td_text_of(path), &err) == TD_OK);
    take_last(&rest, split->name);
    take_last(&rest, split->word);
    REQUIRE(td_snapshot_resolve(&named, fuzz_catalog(), rest, &err) == TD_OK);
    REQUIRE(named == split->model);
}

static void append_encoded(td_buffer *path, td_text part)
{
    for (size_t i = 0; i < part.length; i++)
        td_buffer_printf(path, "%%%02X", (unsigned char)part.data[i]);
}

/* A program that encodes the id and the name fully always gets what it meant. */
static void check_encoded_form(const td_model_path *split, td_arena *arena)
{
    td_buffer path = {0};
    append_encoded(&path, td_text_of(split->model->id));
    td_buffer_printf(&path, "/%.*s/", TD_SHOW(split->word));
    append_encoded(&path, split->name);

    td_model_path again;
    td_error err;
    REQUIRE(split_path(&again, path.data, arena, &err) == TD_OK && again.model == split->model);
    REQUIRE(!td_text_compare(again.word, split->word) && !td_text_compare(again.name, split->name));
    td_buffer_free(&path);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    td_arena arena = {0};
    const char *path = fuzz_text(&arena, data, size);
    td_model_path split;
    td_error err = {0};
    td_status status = split_path(&split, path, &arena, &err);
    if (status != TD_OK)
        fuzz_require_refusal(status, &err);
    else
        check_nothing_is_lost(&split, path, &arena);
    if (status == TD_OK && split.name.data && is_word(NULL, split.word))
        check_encoded_form(&split, &arena);
    td_arena_free(&arena);
    return 0;
}
