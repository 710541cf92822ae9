/* "Did you mean": what is offered for a name, and that far-fetched names are not. */
#include "core/base/nearest.h"
#include "tests/unit/unit.h"

static const char *const names[] = {
    "distilbert/distilgpt2",
    "dtype",
    "lm_head.weight",
    "model.layers.0.mlp.up_proj.weight",
    "model.layers.1.mlp.up_proj.weight",
    "openai-community/gpt2/model.safetensors",
    "openai-community/gpt2",
    "openai-community/gpt2/model",
    "t5/model.safetensors",
    "w",
    "workers",
    "wte.weight",
};

static void check(const char *wanted, const char *hint)
{
    td_nearest nearest = {.wanted = td_text_of(wanted), .max_count = TD_MAX_NEAREST};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        td_nearest_offer(&nearest, td_text_of(names[i]));
    assert_string_equal(td_nearest_hint(&nearest), hint);
}

#define OFFERS(wanted, name) check(wanted, "; did you mean '" name "'?")

static void a_typo_is_corrected(void **state)
{
    (void)state;
    OFFERS("dtpye", "dtype");
    OFFERS("type", "dtype");
    OFFERS("dtypes", "dtype");
    OFFERS("W", "w");
    OFFERS("wrokres", "workers");
    OFFERS("lm-head.wieght", "lm_head.weight");
}

static void a_part_or_another_prefix_is_completed(void **state)
{
    (void)state;
    OFFERS("model.layers.0.up_proj.weight", "model.layers.0.mlp.up_proj.weight");
    OFFERS("lm_head.dense.weight", "lm_head.weight");
    OFFERS("wte", "wte.weight");
    OFFERS("GPT2", "openai-community/gpt2");
    OFFERS("openai/gpt2", "openai-community/gpt2");
    OFFERS("transformer.wte.weight", "wte.weight");
    OFFERS("transformer.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight");
}

static void only_the_likeliest_names_are_offered(void **state)
{
    (void)state;
    OFFERS("model.layers.1.mlp.up_prj.weight", "model.layers.1.mlp.up_proj.weight");
    check("up_proj", "; did you mean 'model.layers.0.mlp.up_proj.weight' or "
                     "'model.layers.1.mlp.up_proj.weight'?");
}

static void nothing_far_fetched_is_offered(void **state)
{
    (void)state;
    static const char *const strangers[] = {
        "",
        "x",
        "shape",
        "llama",
        "eight",
        "classifier.weight",
        "bert/model.safetensors",
        "openai-community/whisper",
        "model.layers.0.self_attn.q_proj.weight",
        "a.w.b",
    };
    for (size_t i = 0; i < sizeof strangers / sizeof *strangers; i++)
        check(strangers[i], "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_typo_is_corrected),
        cmocka_unit_test(a_part_or_another_prefix_is_completed),
        cmocka_unit_test(only_the_likeliest_names_are_offered),
        cmocka_unit_test(nothing_far_fetched_is_offered),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
