/* Trees are those that jansson's parser builds, and take no more memory than is promised. */

#include "core/base/util.h"
#include "tests/unit/jansson_oracle.h"
#include "tests/unit/unit.h"

static json_t *parse(td_json_error *error, td_text text, size_t flags, size_t budget)
{
    json_t *value;
    td_error err;
    assert_int_equal(td_json_parse(&value, error, text, flags, budget, &err), TD_OK);
    return value;
}

static void edge_cases_read_as_in_jansson(void **state)
{
    (void)state;
    static const char *const texts[] = {"",
                                        " ",
                                        "7",
                                        "\"a\"",
                                        "[] []",
                                        "[1,]",
                                        "{\"a\":1,}",
                                        "[01]",
                                        "[1.]",
                                        "[-]",
                                        "[+1]",
                                        "[nul]",
                                        "[NaN]",
                                        "[-0, -0.0, 1e-999, 1E+2]",
                                        "[1e999]",
                                        "[9223372036854775807]",
                                        "[9223372036854775808]",
                                        "[-9223372036854775808]",
                                        "[-9223372036854775809]",
                                        "{\"a\":1,\"b\":2,\"a\":[3]}",
                                        "{\"a\":null,\"a\":null}",
                                        "{\"\":{\"\":\"\"}}",
                                        "[\"\\u0000\"]",
                                        "{\"a\\u0000\":1}",
                                        "[\"\\ud800\"]",
                                        "[\"\\ud83d\\ude00\"]",
                                        "[\"\xC0\x80\"]",
                                        "\xEF\xBB\xBF[true,false,null]",
                                        "\xEF\xBB\xBF\xEF\xBB\xBF[]",
                                        " \xEF\xBB\xBF[]"};
    static const size_t flags[] = {0, JSON_DECODE_ANY, JSON_REJECT_DUPLICATES, JSON_ALLOW_NUL,
                                   JSON_DECODE_INT_AS_REAL};
    for (size_t t = 0; t < TD_COUNT(texts); t++)
        for (size_t f = 0; f < TD_COUNT(flags); f++)
            if (!agrees_with_jansson(td_text_of(texts[t]), flags[f]))
                fail_msg("the parsers disagree on %s with flags %zu", texts[t], flags[f]);
}

static void nesting_and_long_numbers_read_as_in_jansson(void **state)
{
    (void)state;
    for (size_t depth = 2046; depth < 2050; depth++) {
        td_buffer text = {0};
        memset(td_buffer_extend(&text, depth), '[', depth);
        td_buffer_printf(&text, "0.%01000de999", 25);
        memset(td_buffer_extend(&text, depth), ']', depth);
        assert_true(agrees_with_jansson(td_text_in(&text), 0));
        td_buffer_free(&text);
    }
}

static void an_error_has_its_cause_and_place(void **state)
{
    (void)state;
    td_json_error error;
    assert_null(parse(&error, td_text_of("[1,\n 2\n 3]"), 0, SIZE_MAX));
    assert_int_equal(error.failure, TD_JSON_INVALID);
    assert_int_equal(error.line, 3);
    assert_int_equal(error.offset, 8);
    assert_string_equal(error.text, "expected ',' or ']'");
}

static void python_numbers_keep_their_text(void **state)
{
    (void)state;
    static const char *const numbers[] = {"NaN", "-Infinity", "1e999", "-1000000000000000000"};
    static const char *const others[] = {"\"NaN\"", "999999999999999999", "1e308", "\"\\u0000x\""};
    const size_t flags = JSON_DECODE_ANY | TD_JSON_PYTHON_NUMBERS;
    for (size_t i = 0; i < TD_COUNT(numbers); i++) {
        json_t *number = parse(NULL, td_text_of(numbers[i]), flags, SIZE_MAX);
        json_t *other = parse(NULL, td_text_of(others[i]), flags, SIZE_MAX);
        assert_string_equal(td_json_python_number(number), numbers[i]);
        assert_true(other && !td_json_python_number(other));
        json_decref(number);
        json_decref(other);
    }
}

/* ---- Memory ---- */

static size_t held, peak;

/* Counts a block as glibc rounds it, whichever allocator is in use. */
static void *counting_malloc(size_t size)
{
    size_t *block = malloc(2 * sizeof *block + size);
    held += *block = td_max(32, td_ceil_div(size + 8, 16) * 16);
    peak = td_max(peak, held);
    return block + 2;
}

static void counting_free(void *memory)
{
    size_t *block = (size_t *)memory - 2;
    held -= *block;
    free(block);
}

/* Parses an array or an object of `count` such items. */
static void check_memory(const char *brackets, const char *item, size_t count)
{
    td_buffer text = {0};
    for (size_t i = 0; i < count; i++) {
        td_buffer_append(&text, i ? "," : brackets, 1);
        if (*brackets == '{')
            td_buffer_printf(&text, "\"%zu\":", i);
        td_buffer_puts(&text, item);
    }
    td_buffer_puts(&text, brackets + 1);

    peak = 0;
    json_t *value = parse(NULL, td_text_in(&text), TD_JSON_PYTHON_NUMBERS, SIZE_MAX);
    size_t needed = peak;
    assert_non_null(value);
    json_decref(value);
    assert_in_range(needed, 1, td_json_parse_max_memory(text.length, SIZE_MAX));

    td_json_error error;
    peak = 0;
    assert_null(parse(&error, td_text_in(&text), TD_JSON_PYTHON_NUMBERS, needed - 1));
    assert_int_equal(error.failure, TD_JSON_TOO_LARGE);
    assert_int_equal(peak, 0);
    td_buffer_free(&text);
}

static void no_tree_is_larger_than_its_budget(void **state)
{
    (void)state;
    static const char *const items[] = {"{}",        "[]",   "[[{}]]",
                                        "{\"\":{}}", "0",    "0.5",
                                        "NaN",       "\"\"", "\"twenty-four bytes of text\""};
    static const size_t counts[] = {1, 8, 9, 1025, 4097}; /* mostly just after a table has grown */
    json_set_alloc_funcs(counting_malloc, counting_free);
    for (size_t i = 0; i < TD_COUNT(items); i++)
        for (size_t c = 0; c < TD_COUNT(counts); c++) {
            check_memory("[]", items[i], counts[c]);
            check_memory("{}", items[i], counts[c]);
        }
    json_set_alloc_funcs(malloc, free);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(edge_cases_read_as_in_jansson),
        cmocka_unit_test(nesting_and_long_numbers_read_as_in_jansson),
        cmocka_unit_test(an_error_has_its_cause_and_place),
        cmocka_unit_test(python_numbers_keep_their_text),
        cmocka_unit_test(no_tree_is_larger_than_its_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
