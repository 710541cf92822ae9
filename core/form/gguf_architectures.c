/* The names are those of llama.cpp's gguf-py and of transformers. */
#include "core/form/gguf_architectures.h"

#include <inttypes.h>
#include <stdio.h>

static const td_gguf_module outer[] = {
    {"token_embd", "model.embed_tokens", TD_SIZE_VOCABULARY, TD_SIZE_WIDTH, 0},
    {"output_norm", "model.norm", TD_SIZE_WIDTH, TD_SIZE_NONE, 0},
    {"output", "lm_head", TD_SIZE_VOCABULARY, TD_SIZE_WIDTH, 0},
    {0}};

static const td_gguf_module norms[] = {
    {"attn_norm", "input_layernorm", TD_SIZE_WIDTH, TD_SIZE_NONE, 0},
    {"ffn_norm", "post_attention_layernorm", TD_SIZE_WIDTH, TD_SIZE_NONE, 0},
    {0}};

static const td_gguf_module gemma_norms[] = {
    {"attn_norm", "input_layernorm", TD_SIZE_WIDTH, TD_SIZE_NONE, 0},
    {"post_attention_norm", "post_attention_layernorm", TD_SIZE_WIDTH, TD_SIZE_NONE, 0},
    {"ffn_norm", "pre_feedforward_layernorm", TD_SIZE_WIDTH, TD_SIZE_NONE, 0},
    {"post_ffw_norm", "post_feedforward_layernorm", TD_SIZE_WIDTH, TD_SIZE_NONE, 0},
    {0}};

static const td_gguf_module head_norms[] = {
    {"attn_q_norm", "self_attn.q_norm", TD_SIZE_HEAD, TD_SIZE_NONE, 0},
    {"attn_k_norm", "self_attn.k_norm", TD_SIZE_HEAD, TD_SIZE_NONE, 0},
    {0}};

static const td_gguf_module attention[] = {
    {"attn_q", "self_attn.q_proj", TD_SIZE_Q, TD_SIZE_WIDTH, TD_BIAS_QKV},
    {"attn_k", "self_attn.k_proj", TD_SIZE_KV, TD_SIZE_WIDTH, TD_BIAS_QKV},
    {"attn_v", "self_attn.v_proj", TD_SIZE_KV, TD_SIZE_WIDTH, TD_BIAS_QKV},
    {"attn_output", "self_attn.o_proj", TD_SIZE_WIDTH, TD_SIZE_Q, TD_BIAS_O},
    {0}};

static const td_gguf_module mlp[] = {
    {"ffn_gate", "mlp.gate_proj", TD_SIZE_MLP, TD_SIZE_WIDTH, TD_BIAS_MLP},
    {"ffn_up", "mlp.up_proj", TD_SIZE_MLP, TD_SIZE_WIDTH, TD_BIAS_MLP},
    {"ffn_down", "mlp.down_proj", TD_SIZE_WIDTH, TD_SIZE_MLP, TD_BIAS_MLP},
    {0}};

static const td_gguf_module mixtral_experts[] = {
    {"ffn_gate_inp", "block_sparse_moe.gate", TD_SIZE_EXPERTS, TD_SIZE_WIDTH, 0},
    {"ffn_gate_exps", "block_sparse_moe.experts.#.w1", TD_SIZE_MLP, TD_SIZE_WIDTH, 0},
    {"ffn_up_exps", "block_sparse_moe.experts.#.w3", TD_SIZE_MLP, TD_SIZE_WIDTH, 0},
    {"ffn_down_exps", "block_sparse_moe.experts.#.w2", TD_SIZE_WIDTH, TD_SIZE_MLP, 0},
    {0}};

static const td_gguf_module qwen_experts[] = {
    {"ffn_gate_inp", "mlp.gate", TD_SIZE_EXPERTS, TD_SIZE_WIDTH, 0},
    {"ffn_gate_exps", "mlp.experts.#.gate_proj", TD_SIZE_EXPERT_MLP, TD_SIZE_WIDTH, 0},
    {"ffn_up_exps", "mlp.experts.#.up_proj", TD_SIZE_EXPERT_MLP, TD_SIZE_WIDTH, 0},
    {"ffn_down_exps", "mlp.experts.#.down_proj", TD_SIZE_WIDTH, TD_SIZE_EXPERT_MLP, 0},
    {0}};

static const td_gguf_module phi3_block[] = {
    {"attn_qkv", "self_attn.qkv_proj", TD_SIZE_QKV, TD_SIZE_WIDTH, 0},
    {"attn_output", "self_attn.o_proj", TD_SIZE_WIDTH, TD_SIZE_Q, 0},
    {"ffn_up", "mlp.gate_up_proj", TD_SIZE_GATE_UP, TD_SIZE_WIDTH, 0},
    {"ffn_down", "mlp.down_proj", TD_SIZE_WIDTH, TD_SIZE_MLP, 0},
    {0}};

static const td_gguf_module gpt2_outer[] = {
    {"token_embd", "transformer.wte", TD_SIZE_VOCABULARY, TD_SIZE_WIDTH, 0},
    {"position_embd", "transformer.wpe", TD_SIZE_CONTEXT, TD_SIZE_WIDTH, 0},
    {"output_norm", "transformer.ln_f", TD_SIZE_WIDTH, TD_SIZE_NONE, TD_BIAS_NORM},
    {"output", "lm_head", TD_SIZE_VOCABULARY, TD_SIZE_WIDTH, 0},
    {0}};

static const td_gguf_module gpt2_block[] = {
    {"attn_norm", "ln_1", TD_SIZE_WIDTH, TD_SIZE_NONE, TD_BIAS_NORM},
    {"attn_qkv", "attn.c_attn", TD_SIZE_QKV, TD_SIZE_WIDTH, TD_BIAS_QKV},
    {"attn_output", "attn.c_proj", TD_SIZE_WIDTH, TD_SIZE_Q, TD_BIAS_O},
    {"ffn_norm", "ln_2", TD_SIZE_WIDTH, TD_SIZE_NONE, TD_BIAS_NORM},
    {"ffn_up", "mlp.c_fc", TD_SIZE_MLP, TD_SIZE_WIDTH, TD_BIAS_MLP},
    {"ffn_down", "mlp.c_proj", TD_SIZE_WIDTH, TD_SIZE_MLP, TD_BIAS_MLP},
    {0}};

#define LAYERS(...) "model.layers.", outer, .block = {__VA_ARGS__}

static const td_gguf_architecture architectures[] = {
    {"llama", "llama", "LlamaForCausalLM", LAYERS(norms, attention, mlp), TD_GGUF_PERMUTED,
     .optional_biases = TD_BIAS_ATTENTION | TD_BIAS_MLP, .left_out = "rope_freqs.weight"},
    {"llama", "mixtral", "MixtralForCausalLM", LAYERS(norms, attention, mixtral_experts),
     TD_GGUF_PERMUTED, .left_out = "rope_freqs.weight", .experts_key = "num_local_experts"},
    {"qwen2", "qwen2", "Qwen2ForCausalLM", LAYERS(norms, attention, mlp), .biases = TD_BIAS_QKV},
    {"qwen3", "qwen3", "Qwen3ForCausalLM", LAYERS(norms, attention, head_norms, mlp),
     .optional_biases = TD_BIAS_ATTENTION},
    {"qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM",
     LAYERS(norms, attention, head_norms, qwen_experts), TD_GGUF_EXPERT_MLP,
     .optional_biases = TD_BIAS_ATTENTION, .experts_key = "num_experts"},
    {"gemma2", "gemma2", "Gemma2ForCausalLM", LAYERS(gemma_norms, attention, mlp), TD_GGUF_GEMMA,
     .optional_biases = TD_BIAS_ATTENTION, .window = 4096, .full_every = 2, .blocks_of_27b = 46},
    {"gemma3", "gemma3_text", "Gemma3ForCausalLM", LAYERS(gemma_norms, attention, head_norms, mlp),
     TD_GGUF_GEMMA | TD_GGUF_LOCAL_ROPE, .optional_biases = TD_BIAS_ATTENTION,
     .left_out = "v.* mm.*", .theta = 1e6, .full_every = 6, .blocks_of_27b = 62},
    {"phi3", "phi3", "Phi3ForCausalLM", LAYERS(norms, phi3_block), TD_GGUF_LONG_ROPE,
     .left_out = "rope_factors_long.weight rope_factors_short.weight"},
    {"gpt2", "gpt2", "GPT2LMHeadModel", "transformer.h.", gpt2_outer, .block = {gpt2_block},
     TD_GGUF_GPT2, .biases = TD_BIAS_ATTENTION | TD_BIAS_MLP | TD_BIAS_NORM},
};

td_status td_gguf_find_architecture(const td_gguf_architecture **architecture, const char *name,
                                    bool has_experts, td_error *err)
{
    *architecture = NULL;
    for (const td_gguf_architecture *a = architectures; a < architectures + TD_COUNT(architectures);
         a++)
        if (strcmp(a->name, name) == 0 && (!*architecture || !a->experts_key != has_experts))
            *architecture = a;
    if (*architecture)
        return TD_OK;

    td_buffer known = {0};
    for (size_t i = 0; i < TD_COUNT(architectures); i++)
        if (!i || strcmp(architectures[i].name, architectures[i - 1].name) != 0)
            td_buffer_printf(&known, "%s%s", i ? ", " : "", architectures[i].name);
    td_status status = td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                               "its architecture is '%.100s', and only %s are translated", name,
                               td_buffer_text(&known));
    td_buffer_free(&known);
    return status;
}

static const td_gguf_module *find_module(const td_gguf_module *list, td_text name)
{
    for (; list && list->stored; list++)
        if (td_text_is(name, list->stored))
            return list;
    return NULL;
}

bool td_gguf_locate(td_gguf_place *place, const td_gguf_architecture *architecture, td_text stored)
{
    td_text word, number;
    td_text_next(&word, &stored, '.');
    *place = (td_gguf_place){.is_in_block = td_text_is(word, "blk")};
    if (!place->is_in_block)
        place->module = find_module(architecture->outer, word);
    else if (td_text_next(&number, &stored, '.') && td_parse_u64(&place->block, number) &&
             td_text_next(&word, &stored, '.'))
        for (size_t i = 0; i < TD_GGUF_MAX_GROUPS && !place->module; i++)
            place->module = find_module(architecture->block[i], word);
    if (!place->module || !stored.data)
        return false;
    place->is_bias = td_text_is(stored, "bias") &&
                     place->module->bias & (architecture->biases | architecture->optional_biases);
    return place->is_bias || td_text_is(stored, "weight");
}

td_gguf_name td_gguf_name_at(const td_gguf_place *place, const td_gguf_architecture *architecture)
{
    const td_gguf_module *module = place->module;
    td_gguf_name name = {
        .is_permuted = architecture->traits & TD_GGUF_PERMUTED &&
                       (!strcmp(module->stored, "attn_q") || !strcmp(module->stored, "attn_k")),
        .is_transposed = architecture->traits & TD_GGUF_GPT2 && place->is_in_block &&
                         module->columns && !place->is_bias};
    const char *suffix = place->is_bias ? "bias" : "weight";
    if (place->is_in_block)
        snprintf(name.text, sizeof name.text, "%s%" PRIu64 ".%s.%s", architecture->block_prefix,
                 place->block, module->name, suffix);
    else
        snprintf(name.text, sizeof name.text, "%s.%s", module->name, suffix);
    return name;
}

bool td_gguf_translate(td_gguf_name *name, const char *architecture, td_text stored)
{
    td_gguf_place place;
    for (size_t i = 0; i < TD_COUNT(architectures); i++)
        if (strcmp(architectures[i].name, architecture) == 0 &&
            td_gguf_locate(&place, &architectures[i], stored)) {
            *name = td_gguf_name_at(&place, &architectures[i]);
            return true;
        }
    return false;
}
