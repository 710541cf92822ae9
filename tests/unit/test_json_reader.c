/* The streaming JSON reader accepts what jansson accepts, and reads the same values. */
#include <sys/mman.h>
#include <unistd.h>

#include "core/base/util.h"
#include "core/formats/json_cursor.h"
#include "core/formats/meta.h"
#include "tests/unit/unit.h"

static const char *const documents[] = {
    "{\"a.weight\":{\"dtype\":\"F16\",\"shape\":[2,30],\"data_offsets\":[0,120]}}",
    " [true, false,null, -1, 0, 10, -2.5e-3, 1E+2, 0.125, [], {}, [[{\"k\": []}]] ]\r\n",
    "[\"\\\"\\\\\\/\\b\\f\\n\\r\\t\", \"\\u00e9\\u20AC\\ud83d\\ude00\\u0000\", \"\"]",
    "{\"\xC3\xA9\": \"\xE2\x82\xAC \xF0\x9F\x98\x80 \x7F\"}",
};

static td_status read_one_value(td_meta *out, td_cursor *in, td_error *err)
{
    td_json_reader json;
    td_json_open(&json, in, td_remaining(in));
    td_meta_key(out, "value", strlen("value"));
    td_json_read_value(&json, out);
    return td_json_close(&json, TD_OK, err);
}

/* Returns whether the text is valid, having checked that both readers agree. */
static bool agree(td_text text)
{
    int fd = memfd_create("json", 0);
    struct stat info;
    char path[32];
    assert_int_equal(write(fd, text.data, text.length), text.length);
    assert_int_equal(fstat(fd, &info), 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    td_table table = {.file = {"json", path, td_stamp_of(&info)},
                      .importer = &(td_importer){.read_metadata = read_one_value}};

    td_meta meta = {.only_key = td_text_of("value")};
    td_error err;
    json_error_t problem;
    const size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL;
    bool valid = td_meta_read(&meta, &table, &err) == TD_OK;
    json_t *want = json_loadb(text.data, text.length, flags, &problem);
    /* Two limits of jansson's own, which JSON does not have. */
    bool beyond_jansson = !want && (json_error_code(&problem) == json_error_numeric_overflow ||
                                    json_error_code(&problem) == json_error_null_byte_in_key);
    if (!beyond_jansson && valid != (want != NULL))
        fail_msg("the readers disagree on %.*s", TD_SHOW(td_text_trim(text)));
    if (want) {
        json_t *got = json_loads(td_meta_find(&meta, "value"), flags, NULL);
        assert_true(json_equal(got, want));
        json_decref(got);
    }
    json_decref(want);
    td_meta_free(&meta);
    close(fd);
    return valid;
}

static void a_token_may_straddle_the_end_of_the_window(void **state)
{
    (void)state;
    enum { FIRST_WINDOW = 2048 };
    for (size_t d = 0; d < TD_COUNT(documents); d++)
        for (size_t inside = 0; inside <= strlen(documents[d]); inside++) {
            td_buffer text = {0};
            td_buffer_printf(&text, "%*s%s", (int)(FIRST_WINDOW - inside), "", documents[d]);
            assert_true(agree(td_text_in(&text)));
            td_buffer_free(&text);
        }
}

static void damaged_documents_get_the_same_verdict(void **state)
{
    (void)state;
    static const char alphabet[] =
        "{}[]:,\"\\ \n\t-+.0123456789eEudDcCntfx\x01\x80\xBF\xC0\xED\xF4\xFF";
    uint64_t seed = 2;
    size_t valid = 0, rounds = 8000;
    for (size_t round = 0; round < rounds; round++) {
        char text[128];
        size_t length =
            (size_t)snprintf(text, sizeof text, "%s", documents[round % TD_COUNT(documents)]);
        for (uint64_t edits = 1 + random_below(&seed, 2); edits > 0; edits--) {
            size_t at = random_below(&seed, length);
            if (random_below(&seed, 3))
                text[at] = alphabet[random_below(&seed, sizeof alphabet - 1)];
            else
                memmove(text + at, text + at + 1, --length - at);
        }
        valid += agree((td_text){text, length});
    }
    assert_in_range(valid, rounds / 10, rounds - rounds / 10);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_token_may_straddle_the_end_of_the_window),
        cmocka_unit_test(damaged_documents_get_the_same_verdict),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
