/* A GGUF's metadata as config.json. */
#include "core/form/gguf.h"
#include "core/form/gguf_rope.h"
#include "core/json/json.h"
#include "core/json/parse.h"

/* Keys that need not be read: they repeat what the tensors show, do not bear on the logits, or have
 * the value that changes nothing. */
static const char harmless_keys[] =
    "vocab_size=* context_length=* feed_forward_length=* expert_feed_forward_length=* "
    "expert_shared_feed_forward_length=* attention.head_dim=* attention.layer_norm_epsilon=* "
    "tensor_data_layout=* pooling_type=* vision.* mm.* rope.scaling.finetuned=* "
    "rope.scaling.original_context_length=* rope.scaling.attn_factor=1.0 rope.mrope_section=[[]] "
    "attention.causal=true attention.max_alibi_bias=0.0 attention.clamp_kqv=0.0 "
    "use_parallel_residual=false expert_used_count=0 expert_shared_count=0 expert_gating_func=1 "
    "expert_group_count=[01] expert_group_used_count=[01] expert_weights_scale=1.0 "
    "expert_weights_norm=true leading_dense_block_count=0 nextn_predict_layers=0";

typedef struct writer {
    td_gguf_outline outline;
    json_t *config; /* NULL once memory has run out */
} writer;

static void put(writer *w, const char *key, json_t *value)
{
    w->config = td_json_with(w->config, key, value);
}

static void put_count(writer *w, const char *key, uint64_t count)
{
    put(w, key, json_integer((json_int_t)count));
}

static void put_gpt2(writer *w)
{
    td_gguf_outline *o = &w->outline;
    put_count(w, "n_embd", o->sizes[TD_SIZE_WIDTH]);
    put_count(w, "n_inner", o->sizes[TD_SIZE_MLP]);
    put_count(w, "n_layer", o->blocks);
    put_count(w, "n_head", o->heads);
    put_count(w, "n_positions", o->sizes[TD_SIZE_CONTEXT]);
    put(w, "layer_norm_epsilon",
        json_real(td_gguf_real(&o->keys, "attention.layer_norm_epsilon", TD_NO_REAL)));
}

static void put_sizes(writer *w)
{
    td_gguf_outline *o = &w->outline;
    const td_gguf_architecture *architecture = o->architecture;
    put_count(w, "hidden_size", o->sizes[TD_SIZE_WIDTH]);
    put_count(w, "intermediate_size", o->sizes[TD_SIZE_MLP]);
    put_count(w, "num_hidden_layers", o->blocks);
    put_count(w, "num_attention_heads", o->heads);
    put_count(w, "num_key_value_heads", o->kv_heads);
    if (!(architecture->traits & TD_GGUF_LONG_ROPE) ||
        o->sizes[TD_SIZE_Q] != o->sizes[TD_SIZE_WIDTH])
        put_count(w, "head_dim", o->sizes[TD_SIZE_HEAD]);
    o->sizes[TD_SIZE_CONTEXT] = td_gguf_count(&o->keys, "context_length", TD_NO_COUNT);
    put_count(w, "max_position_embeddings", o->sizes[TD_SIZE_CONTEXT]);
    double epsilon = architecture->traits & TD_GGUF_GEMMA ? 1e-6 : TD_NO_REAL;
    put(w, "rms_norm_eps",
        json_real(td_gguf_real(&o->keys, "attention.layer_norm_rms_epsilon", epsilon)));
    if (architecture->optional_biases & TD_BIAS_ATTENTION)
        put(w, "attention_bias", json_boolean(o->biases & TD_BIAS_ATTENTION));
    if (architecture->optional_biases & TD_BIAS_MLP)
        put(w, "mlp_bias", json_boolean(o->biases & TD_BIAS_MLP));
}

static void put_experts(writer *w)
{
    td_gguf_outline *o = &w->outline;
    uint64_t used = td_gguf_count(&o->keys, "expert_used_count", TD_NO_COUNT);
    if (!used || used > o->sizes[TD_SIZE_EXPERTS])
        td_gguf_refuse_key(&o->keys, "expert_used_count", "which does not fit its expert_count");
    put_count(w, o->architecture->experts_key, o->sizes[TD_SIZE_EXPERTS]);
    put_count(w, "num_experts_per_tok", used);
    if (o->architecture->traits & TD_GGUF_EXPERT_MLP) {
        put_count(w, "moe_intermediate_size", o->sizes[TD_SIZE_EXPERT_MLP]);
        /* Only Ollama stores this. llama.cpp always normalizes. */
        put(w, "norm_topk_prob", json_boolean(td_gguf_flag(&o->keys, "norm_top_k_prob", true)));
    }
}

/* The pattern is a period, or a list that says of each layer whether it has a window. */
static td_status put_layer_types(writer *w, const td_context *context, bool has_window,
                                 td_error *err)
{
    static const char name[] = "attention.sliding_window_pattern";
    td_gguf_outline *o = &w->outline;
    const char *text = td_gguf_key(&o->keys, name);
    json_t *list = NULL, *types;
    uint64_t period = 1;
    if (text && strchr("[{", text[0])) {
        const char *key = td_arena_printf(context->arena, "%s%s", o->keys.prefix, name);
        const td_meta *whole;
        TD_TRY(key ? td_set_metadata(&whole, context, o->set, td_text_of(key), err)
                   : td_fail_memory(err));
        TD_TRY(td_json_parse(&list, NULL, td_text_of(td_meta_find(whole, key)), 0,
                             TD_JSON_SMALL_BUDGET, err));
        if (json_array_size(list) != o->blocks || !json_is_boolean(json_array_get(list, 0)))
            td_gguf_refuse_key(&o->keys, name, "and must be true or false for each block");
    } else {
        period = td_gguf_count(&o->keys, name, o->architecture->full_every);
    }
    types = json_array();
    for (size_t i = 0; i < o->blocks; i++) {
        bool slides = list ? json_is_true(json_array_get(list, i)) : !period || (i + 1) % period;
        types = td_json_push(
            types, json_string(has_window && slides ? "sliding_attention" : "full_attention"));
    }
    json_decref(list);
    put(w, "layer_types", types);
    return TD_OK;
}

static void put_gemma(writer *w)
{
    static const char *const caps[] = {"attn_logit_softcapping", "final_logit_softcapping"};
    td_gguf_outline *o = &w->outline;
    for (size_t i = 0; i < TD_COUNT(caps); i++) {
        double cap = td_gguf_real(&o->keys, caps[i], 0);
        put(w, caps[i], cap != 0 ? json_real(cap) : json_null());
    }
    /* This is not stored. llama.cpp knows it by the number of blocks too. */
    put_count(w, "query_pre_attn_scalar",
              o->blocks == o->architecture->blocks_of_27b ? o->sizes[TD_SIZE_WIDTH] / o->heads
                                                          : o->sizes[TD_SIZE_HEAD]);
}

static td_status put_window(writer *w, const td_context *context, td_error *err)
{
    static const char name[] = "attention.sliding_window";
    td_gguf_outline *o = &w->outline;
    uint64_t window = td_gguf_count(&o->keys, name, o->architecture->window);
    if (o->architecture->traits & TD_GGUF_GEMMA) {
        /* transformers makes a window's mask even if no layer uses it, so it needs a size. */
        put_count(w, "sliding_window", window ? window : o->sizes[TD_SIZE_CONTEXT]);
        return put_layer_types(w, context, window, err);
    }
    if (o->architecture->traits & TD_GGUF_LONG_ROPE)
        put(w, "sliding_window", window ? json_integer((json_int_t)window) : json_null());
    else if (window && window < o->sizes[TD_SIZE_CONTEXT])
        td_gguf_refuse_key(&o->keys, name, "which is not translated for this architecture");
    return TD_OK;
}

/* An id that is absent is written as null, or transformers would take its own default. */
static void put_token_ids(writer *w)
{
    static const char *const names[][2] = {{"bos_token_id", "bos_token_id"},
                                           {"eos_token_id", "eos_token_id"},
                                           {"pad_token_id", "padding_token_id"}};
    td_gguf_keys keys = {w->outline.keys.meta, .prefix = "tokenizer.ggml."};
    for (size_t i = 0; i < TD_COUNT(names); i++) {
        int64_t id = td_gguf_token_id(&keys, names[i][1], w->outline.sizes[TD_SIZE_VOCABULARY]);
        put(w, names[i][0], id < 0 ? json_null() : json_integer(id));
    }
}

static td_status put_all(writer *w, const td_context *context, td_error *err)
{
    td_gguf_outline *o = &w->outline;
    const td_gguf_architecture *architecture = o->architecture;
    w->config = json_pack("{s[s] ss}", "architectures", architecture->class_name, "model_type",
                          architecture->model_type);
    put_count(w, "vocab_size", o->sizes[TD_SIZE_VOCABULARY]);
    if (architecture->traits & TD_GGUF_GPT2) {
        put_gpt2(w);
    } else {
        put_sizes(w);
        TD_TRY(td_gguf_add_rope(&w->config, o, context, err));
        TD_TRY(put_window(w, context, err));
    }
    if (architecture->experts_key)
        put_experts(w);
    if (architecture->traits & TD_GGUF_GEMMA)
        put_gemma(w);
    put(w, "tie_word_embeddings", json_boolean(o->is_tied));
    put_token_ids(w);
    td_gguf_refuse_unread(&o->keys, harmless_keys);
    TD_TRY(td_gguf_keys_check(&o->keys, err));
    return w->config ? TD_OK : td_fail_memory(err);
}

td_status td_gguf_config(json_t **config, const td_context *context, const td_model *model,
                         td_error *err)
{
    writer w = {0};
    const td_tensor_set *set;
    TD_TRY(td_set_dequantized(&set, context, model, err));
    TD_TRY(td_gguf_outline_read(&w.outline, context, set, err));
    if (put_all(&w, context, err) != TD_OK) {
        json_decref(w.config);
        return err->code;
    }
    *config = w.config;
    return TD_OK;
}
