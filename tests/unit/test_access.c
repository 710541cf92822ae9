/* Who is let in while a reload scans, which is too brief to catch from outside. */
#include "server/http/access.h"

#include "core/catalog/scope.h"
#include "tests/unit/unit.h"

static td_buffer parse(const char *lines)
{
    td_buffer tokens = {0};
    assert_int_equal(td_tokens_parse(&tokens, td_text_of(lines), "", &(td_error){0}), TD_OK);
    return tokens;
}

/* Which of the models a, b and c the token sees; NULL if it is refused. */
static const char *seen_by(td_access *access, const char *secret)
{
    static char seen[4];
    td_token *token;
    if (td_access_check_token(&token, access, td_text_of(secret), &(td_error){0}) != TD_OK)
        return NULL;
    char *end = seen;
    for (char id[] = "a"; id[0] <= 'c'; id[0]++)
        if (!td_token_is_scoped(token) ||
            td_scope_has(td_text_of(token->scope), &(td_model){.id = id}))
            *end++ = id[0];
    *end = '\0';
    td_token_unref(token);
    return seen;
}

static void a_token_has_what_both_files_give_it(void **state)
{
    (void)state;
    td_access access;
    td_access_init(&access, NULL);
    td_buffer before = parse("removed-00000000\n"
                             "moved-0000000000 models=a,b\n"
                             "widened-00000000 models=a\n"
                             "narrowed-0000000\n");
    td_buffer after = parse("added-0000000000\n"
                            "moved-0000000000 models=b,c\n"
                            "widened-00000000\n"
                            "narrowed-0000000 models=c\n");
    td_access_set_tokens(&access, &before);

    td_access_narrow(&access, &after);
    assert_null(seen_by(&access, "removed-00000000"));
    assert_null(seen_by(&access, "added-0000000000"));
    assert_string_equal(seen_by(&access, "moved-0000000000"), "b");
    assert_string_equal(seen_by(&access, "widened-00000000"), "a");
    assert_string_equal(seen_by(&access, "narrowed-0000000"), "c");

    td_access_set_tokens(&access, &after);
    assert_string_equal(seen_by(&access, "added-0000000000"), "abc");
    assert_string_equal(seen_by(&access, "moved-0000000000"), "bc");
    td_access_free(&access);
}

static void with_no_token_in_common_nobody_is_let_in(void **state)
{
    (void)state;
    td_access access;
    td_access_init(&access, NULL);
    td_buffer before = parse("removed-00000000"), after = parse("added-0000000000");
    td_access_set_tokens(&access, &before);
    td_access_narrow(&access, &after);
    assert_null(seen_by(&access, "removed-00000000"));
    assert_null(seen_by(&access, "added-0000000000"));
    assert_null(seen_by(&access, ""));
    td_tokens_free(&after);
    td_access_free(&access);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_token_has_what_both_files_give_it),
        cmocka_unit_test(with_no_token_in_common_nobody_is_let_in),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
