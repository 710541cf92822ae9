/* The JSON tokenizer and the tree builder, against jansson's parser. */
#include "core/base/util.h"
#include "tests/fuzz/fuzz.h"
#include "tests/unit/jansson_oracle.h"

/* Gives three bytes at a time, the fewest that hold a byte order mark. */
static td_text next_piece(void *source, uint64_t max)
{
    const char **next = source;
    td_text piece = {*next, td_min(3, max)};
    *next += piece.length;
    return piece;
}

/* Both readers must see the same tokens. */
static void compare_values(td_json_reader *whole, td_json_reader *pieces, unsigned depth)
{
    td_json_token token = td_json_read_token(whole);
    REQUIRE(token == td_json_read_token(pieces));
    REQUIRE(td_text_compare(td_text_in(&whole->text), td_text_in(&pieces->text)) == 0);
    bool (*next)(td_json_reader *) = token == TD_JSON_OBJECT ? td_json_next_key : td_json_next_item;
    while ((token == TD_JSON_OBJECT || token == TD_JSON_ARRAY) && depth) {
        bool has_more = next(whole);
        REQUIRE(has_more == next(pieces));
        if (!has_more)
            break;
        compare_values(whole, pieces, depth - 1);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    td_text text = {(const char *)data, size};
    REQUIRE(agrees_with_jansson(text, JSON_REJECT_DUPLICATES));
    REQUIRE(agrees_with_jansson(text, JSON_DECODE_ANY | JSON_ALLOW_NUL));
    REQUIRE(agrees_with_jansson(text, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL));

    json_t *value;
    td_json_error error;
    td_error err;
    REQUIRE(td_json_parse(&value, &error, text, TD_JSON_PYTHON_NUMBERS, 4096, &err) == TD_OK);
    REQUIRE(value || (error.failure != TD_JSON_OK && error.offset <= size));
    json_decref(value);

    td_json_reader whole, pieces;
    const char *next = text.data;
    td_json_reader_init(&whole, text);
    td_json_reader_init_stream(&pieces, next_piece, &next, 0, size, SIZE_MAX);
    compare_values(&whole, &pieces, 64);
    REQUIRE(whole.failure == pieces.failure && whole.failure_offset == pieces.failure_offset);
    td_json_reader_free(&whole);
    td_json_reader_free(&pieces);
    return 0;
}
