/* The input is a token file. Each scope in it is applied to the catalog. */
#include "core/catalog/scope.h"
#include "server/http/tokens.h"
#include "tests/fuzz/fuzz.h"

/* fnmatch takes long on a glob with very many brackets, and only the operator writes these. */
enum { MAX_SCOPE_BYTES = 256 };

static void check_directory(const td_directory *directory, const td_snapshot *scoped)
{
    for (size_t i = 0; i < directory->model_count; i++)
        REQUIRE(td_snapshot_model(scoped, td_text_of(directory->models[i]->id)));
    const td_directory *child;
    SLIST_FOREACH (child, &directory->children, sibling)
        check_directory(child, scoped);
}

/* Nothing leads to a model outside the scope, and all within it are there. */
static void check_scope(td_token *token)
{
    const td_snapshot *whole = fuzz_catalog();
    td_snapshot *scoped = td_snapshot_ref((td_snapshot *)whole);
    td_error err;
    REQUIRE(td_token_restrict(&scoped, token, &err) == TD_OK);
    for (size_t i = 0; i < whole->model_count; i++)
        REQUIRE(td_scope_has(td_text_of(token->scope), whole->models[i]) ==
                (td_snapshot_model(scoped, td_text_of(whole->models[i]->id)) != NULL));
    for (size_t i = 0; i < scoped->alias_count; i++)
        REQUIRE(td_snapshot_model(scoped, td_text_of(scoped->aliases[i].model->id)));
    for (size_t i = 0; i < scoped->repo_count; i++)
        check_directory(scoped->repos_by_name[i].directory, scoped);
    td_snapshot_unref(scoped);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    td_arena arena = {0};
    td_buffer tokens = {0};
    td_error err;
    td_status status =
        td_tokens_parse(&tokens, td_text_of(fuzz_text(&arena, data, size)), "tokens", &err);
    REQUIRE(status == TD_OK || status == TD_BAD_SETTING);
    for (size_t i = 0; status == TD_OK && i < TD_ITEM_COUNT(&tokens, td_token *); i++) {
        td_token *token = TD_ITEMS(&tokens, td_token *)[i];
        if (token->scope && strlen(token->scope) <= MAX_SCOPE_BYTES)
            check_scope(token);
    }
    td_tokens_free(&tokens);
    td_arena_free(&arena);
    return 0;
}
