#include "core/arch/spelling.h"

#include <stdio.h>

#include "core/arch/module.h"
#include "core/base/util.h"

/* '*' stands for the same text on both sides, and '?' for any letter. Each row is applied to what
 * the rows before it left. */
typedef struct renaming {
    const char *from, *to;
    td_spelling spelling; /* a '?' gives the place */
} renaming;

// clang-format off
#define ROW(from, to) {from, to, {0}}
#define THIRD(from, to) {from, to, {.share = TD_THIRD_OF_ROWS}}
#define SOME(from, to) {from, to, {.share = TD_SOME_ROWS}}
#define MLP(from, to) {from, to, {TD_SOME_ROWS, .place = TD_PLACE_MLP}}
#define SWAP(from, to) {from, to, {.swaps_halves = true}}
#define META(from, to) {from, to, {.has_metas_order = true}}
#define END {0}

static const renaming any_family[] = {
    ROW("*_base_layer", "*"), ROW("*_base_layer", "*"), /* PEFT wraps once for each parameter */
    ROW("*_processor_to_q", "*_to_q"), ROW("*_processor_to_k", "*_to_k"),
    ROW("*_processor_to_v", "*_to_v"), ROW("*_processor_to_out", "*_to_out_0"),
    END};

static const renaming clip[] = {
    ROW("text_model_*", "*"), ROW("encoder_layers_*", "resblocks_*"),
    THIRD("*_self_attn_?_proj", "*_attn_in_proj_weight"),
    ROW("*_self_attn_out_proj", "*_attn_out_proj"),
    ROW("*_mlp_fc1", "*_mlp_c_fc"), ROW("*_mlp_fc2", "*_mlp_c_proj"),
    ROW("*_layer_norm1", "*_ln_1"), ROW("*_layer_norm2", "*_ln_2"),
    ROW("embeddings_token_embedding", "token_embedding"), ROW("final_layer_norm", "ln_final"),
    END};

/* After renumber_unet. An upsampler's place in its block depends on what else the block has. */
static const renaming unet[] = {
    ROW("mid_block_attentions_0_*", "middle_block_1_*"),
    ROW("mid_block_resnets_0_*", "middle_block_0_*"), ROW("mid_block_resnets_1_*", "middle_block_2_*"),
    ROW("input_blocks_*_0_conv", "input_blocks_*_0_op"),
    ROW("output_blocks_*_?_conv", "output_blocks_*_upsampler"),
    ROW("*_conv1", "*_in_layers_2"), ROW("*_conv2", "*_out_layers_3"),
    ROW("*_time_emb_proj", "*_emb_layers_1"), ROW("*_conv_shortcut", "*_skip_connection"),
    ROW("*_norm1", "*_in_layers_0"), ROW("*_norm2", "*_out_layers_0"),
    ROW("conv_in", "input_blocks_0_0"), ROW("conv_norm_out", "out_0"), ROW("conv_out", "out_2"),
    ROW("time_embedding_linear_1", "time_embed_0"), ROW("time_embedding_linear_2", "time_embed_2"),
    ROW("add_embedding_linear_1", "label_emb_0_0"), ROW("add_embedding_linear_2", "label_emb_0_2"),
    END};

/* Flux and its relatives, HunyuanVideo among them. */
static const renaming flux[] = {
    ROW("transformer_blocks_*", "double_blocks_*"), ROW("single_transformer_blocks_*", "single_blocks_*"),
    THIRD("double_*_attn_to_?", "double_*_img_attn_qkv"), THIRD("*_attn_add_?_proj", "*_txt_attn_qkv"),
    ROW("double_*_attn_to_out_0", "double_*_img_attn_proj"), ROW("*_attn_to_add_out", "*_txt_attn_proj"),
    ROW("*_ff_net_0_proj", "*_img_mlp_0"), ROW("*_ff_net_2", "*_img_mlp_2"),
    ROW("*_ff_linear_in", "*_img_mlp_0"), ROW("*_ff_linear_out", "*_img_mlp_2"),
    ROW("*_ff_context_net_0_proj", "*_txt_mlp_0"), ROW("*_ff_context_net_2", "*_txt_mlp_2"),
    ROW("*_ff_context_linear_in", "*_txt_mlp_0"), ROW("*_ff_context_linear_out", "*_txt_mlp_2"),
    ROW("*_mlp_fc1", "*_mlp_0"), ROW("*_mlp_fc2", "*_mlp_2"),
    ROW("*_norm1_linear", "*_img_mod_lin"), ROW("*_norm1_context_linear", "*_txt_mod_lin"),
    ROW("*_mod_linear", "*_mod_lin"), ROW("*_modulation_linear", "*_modulation_lin"),
    ROW("double_stream_*_linear", "double_stream_*_lin"),
    ROW("double_*_attn_norm_q", "double_*_img_attn_norm_query_norm"),
    ROW("double_*_attn_norm_k", "double_*_img_attn_norm_key_norm"),
    ROW("*_attn_norm_added_q", "*_txt_attn_norm_query_norm"),
    ROW("*_attn_norm_added_k", "*_txt_attn_norm_key_norm"),
    ROW("single_*_attn_norm_q", "single_*_norm_query_norm"), ROW("single_*_attn_norm_k", "single_*_norm_key_norm"),
    SOME("single_*_attn_to_?", "single_*_linear1"), MLP("single_*_proj_mlp", "single_*_linear1"),
    ROW("*_attn_to_qkv_mlp_proj", "*_linear1"), ROW("single_*_attn_to_out", "single_*_linear2"),
    ROW("single_*_proj_out", "single_*_linear2"), ROW("single_*_norm_linear", "single_*_modulation_lin"),
    ROW("*_processor_qkv_lora1", "*_img_attn_qkv"), ROW("*_processor_proj_lora1", "*_img_attn_proj"),
    ROW("*_processor_qkv_lora2", "*_txt_attn_qkv"), ROW("*_processor_proj_lora2", "*_txt_attn_proj"),
    SOME("single_*_processor_qkv", "single_*_linear1"), ROW("single_*_processor_proj", "single_*_linear2"),
    ROW("x_embedder*", "img_in*"), ROW("context_embedder", "txt_in"),
    ROW("proj_out", "final_layer_linear"), SWAP("norm_out_linear", "final_layer_adaLN_modulation_1"),
    ROW("time_guidance_embed_*", "time_text_embed_*"),
    ROW("time_text_embed_timestep_embedder_*", "time_in_*"), ROW("time_text_embed_text_embedder_*", "vector_in_*"),
    ROW("time_text_embed_guidance_embedder_*", "guidance_in_*"),
    ROW("*_linear_1", "*_in_layer"), ROW("*_linear_2", "*_out_layer"),
    ROW("*_in_mlp_0", "*_in_in_layer"), ROW("*_in_mlp_2", "*_in_out_layer"),
    ROW("context_embedder_token_refiner_refiner_*", "txt_in_individual_token_refiner_*"),
    THIRD("txt_in_*_attn_to_?", "txt_in_*_self_attn_qkv"), ROW("txt_in_*_attn_to_out_0", "txt_in_*_self_attn_proj"),
    ROW("txt_in_*_img_mlp_0", "txt_in_*_mlp_0"), ROW("txt_in_*_img_mlp_2", "txt_in_*_mlp_2"),
    END};

static const renaming sd3[] = {
    ROW("transformer_blocks_*", "joint_blocks_*"),
    THIRD("*_attn_to_?", "*_x_block_attn_qkv"), THIRD("*_attn2_to_?", "*_x_block_attn2_qkv"),
    THIRD("*_attn_add_?_proj", "*_context_block_attn_qkv"),
    ROW("*_attn_to_out_0", "*_x_block_attn_proj"), ROW("*_attn2_to_out_0", "*_x_block_attn2_proj"),
    ROW("*_attn_to_add_out", "*_context_block_attn_proj"),
    ROW("*_ff_net_0_proj", "*_x_block_mlp_fc1"), ROW("*_ff_net_2", "*_x_block_mlp_fc2"),
    ROW("*_ff_context_net_0_proj", "*_context_block_mlp_fc1"), ROW("*_ff_context_net_2", "*_context_block_mlp_fc2"),
    ROW("*_norm1_linear", "*_x_block_adaLN_modulation_1"),
    SWAP("*_norm1_context_linear", "*_context_block_adaLN_modulation_1"),
    ROW("pos_embed_proj", "x_embedder_proj"),
    ROW("proj_out", "final_layer_linear"), SWAP("norm_out_linear", "final_layer_adaLN_modulation_1"),
    ROW("time_text_embed_timestep_embedder_*", "t_embedder_*"), ROW("time_text_embed_text_embedder_*", "y_embedder_*"),
    ROW("*_embedder_linear_1", "*_embedder_mlp_0"), ROW("*_embedder_linear_2", "*_embedder_mlp_2"),
    END};

/* Diffusers' attn1 and attn2, as Wan and Cosmos call them. */
#define SELF_AND_CROSS(theirs, ours) \
    ROW("*_attn1_" theirs, "*_self_attn_" ours), ROW("*_attn2_" theirs, "*_cross_attn_" ours)

static const renaming wan[] = {
    SELF_AND_CROSS("to_q", "q"), SELF_AND_CROSS("to_k", "k"), SELF_AND_CROSS("to_v", "v"),
    SELF_AND_CROSS("to_out_0", "o"), SELF_AND_CROSS("norm_q", "norm_q"), SELF_AND_CROSS("norm_k", "norm_k"),
    ROW("*_attn2_add_k_proj", "*_cross_attn_k_img"), ROW("*_attn2_add_v_proj", "*_cross_attn_v_img"),
    ROW("*_attn2_norm_added_k", "*_cross_attn_norm_k_img"),
    ROW("*_ffn_net_0_proj", "*_ffn_0"), ROW("*_ffn_net_2", "*_ffn_2"),
    ROW("*_norm2", "*_norm3"), ROW("blocks_*_scale_shift_table", "blocks_*_modulation"),
    ROW("condition_embedder_*_embedder_linear_1", "*_embedding_0"),
    ROW("condition_embedder_*_embedder_linear_2", "*_embedding_2"),
    ROW("condition_embedder_time_proj", "time_projection_1"),
    ROW("condition_embedder_image_embedder_*", "img_emb_*"),
    ROW("img_emb_norm1", "img_emb_proj_0"),
    ROW("img_emb_ff_net_0_proj", "img_emb_proj_1"), ROW("img_emb_ff_net_2", "img_emb_proj_3"),
    ROW("img_emb_norm3", "img_emb_proj_4"),
    ROW("proj_out", "head_head"), ROW("scale_shift_table", "head_modulation"),
    END};

static const renaming dit_adaln[] = {
    ROW("transformer_blocks_*", "blocks_*"),
    SELF_AND_CROSS("to_q", "q_proj"), SELF_AND_CROSS("to_k", "k_proj"), SELF_AND_CROSS("to_v", "v_proj"),
    SELF_AND_CROSS("to_out_0", "output_proj"),
    ROW("*_ff_net_0_proj", "*_mlp_layer1"), ROW("*_ff_net_2", "*_mlp_layer2"),
    ROW("*_norm1_linear_1", "*_adaln_modulation_self_attn_1"), ROW("*_norm1_linear_2", "*_adaln_modulation_self_attn_2"),
    ROW("*_norm2_linear_1", "*_adaln_modulation_cross_attn_1"), ROW("*_norm2_linear_2", "*_adaln_modulation_cross_attn_2"),
    ROW("*_norm3_linear_1", "*_adaln_modulation_mlp_1"), ROW("*_norm3_linear_2", "*_adaln_modulation_mlp_2"),
    END};

static const renaming krea2[] = {
    ROW("transformer_blocks_*", "blocks_*"), ROW("text_fusion_*", "txtfusion_*"),
    ROW("*_to_q", "*_wq"), ROW("*_to_k", "*_wk"), ROW("*_to_v", "*_wv"),
    ROW("*_to_out_0", "*_wo"), ROW("*_to_gate", "*_gate"),
    ROW("*_ff_down", "*_mlp_down"), ROW("*_ff_gate", "*_mlp_gate"), ROW("*_ff_up", "*_mlp_up"),
    END};

static const renaming z_image[] = {
    THIRD("*_attention_to_?", "*_attention_qkv"), ROW("*_attention_to_out_0", "*_attention_out"),
    ROW("all_x_embedder_2-1", "x_embedder"), ROW("all_final_layer_2-1_*", "final_layer_*"),
    END};

static const renaming ltx[] = {
    ROW("proj_in", "patchify_proj"), ROW("audio_proj_in", "audio_patchify_proj"),
    ROW("time_embed_*", "adaln_single_*"), ROW("audio_time_embed_*", "audio_adaln_single_*"),
    ROW("*_norm_q", "*_q_norm"), ROW("*_norm_k", "*_k_norm"),
    END};

/* To the names that GGUF has. */
static const renaming llm[] = {
    ROW("layers_*", "blk_*"), ROW("h_*", "blk_*"),
    ROW("*_self_attn_q_proj", "*_attn_q"), ROW("*_self_attn_k_proj", "*_attn_k"),
    ROW("*_self_attn_v_proj", "*_attn_v"), ROW("*_self_attn_o_proj", "*_attn_output"),
    ROW("*_self_attn_qkv_proj", "*_attn_qkv"), ROW("*_mlp_gate_up_proj", "*_ffn_up"),
    ROW("*_mlp_gate_proj", "*_ffn_gate"), ROW("*_mlp_up_proj", "*_ffn_up"), ROW("*_mlp_down_proj", "*_ffn_down"),
    ROW("*_attn_c_attn", "*_attn_qkv"), ROW("*_attn_c_proj", "*_attn_output"),
    ROW("*_mlp_c_fc", "*_ffn_up"), ROW("*_mlp_c_proj", "*_ffn_down"),
    META("*_attention_wq", "*_attn_q"), META("*_attention_wk", "*_attn_k"),
    ROW("*_attention_wv", "*_attn_v"), ROW("*_attention_wo", "*_attn_output"),
    ROW("*_feed_forward_w1", "*_ffn_gate"), ROW("*_feed_forward_w2", "*_ffn_down"), ROW("*_feed_forward_w3", "*_ffn_up"),
    ROW("embed_tokens", "token_embd"), ROW("wte", "token_embd"), ROW("tok_embeddings", "token_embd"),
    ROW("lm_head", "output"),
    END};

static const struct {
    const char *family;
    const renaming *rows;
} dialects[] = {
    {"sd1", unet}, {"sd2", unet}, {"sdxl", unet}, {"sdxl-refiner", unet}, {"sd3", sd3},
    {"flux", flux}, {"flux2", flux}, {"chroma", flux}, {"hunyuan-video", flux},
    {"wan", wan}, {"dit-adaln", dit_adaln}, {"krea2", krea2}, {"z-image", z_image}, {"ltx", ltx},
    {"llm", llm},
};

/* Diffusers' item j of level i is the original's block 3i + j + first. */
static const struct {
    const char *side, *item, *blocks;
    unsigned first, place;
} unet_blocks[] = {
    {"down_blocks_", "_resnets_", "input_blocks", 1, 0},
    {"down_blocks_", "_attentions_", "input_blocks", 1, 1},
    {"down_blocks_", "_downsamplers_", "input_blocks", 3, 0},
    {"up_blocks_", "_resnets_", "output_blocks", 0, 0},
    {"up_blocks_", "_attentions_", "output_blocks", 0, 1},
    {"up_blocks_", "_upsamplers_", "output_blocks", 2, 2},
};

/* The first that matches is used. */
static const struct {
    const char *prefix;
    bool is_second;
} text_encoders[] = {
    {"lora_te2_", true}, {"text_encoder_2.", true}, {"te2.", true},
    {"conditioner.embedders.1.", true}, {"text_encoders.clip_g.", true},
    {"lora_te_", false}, {"lora_te?_", false}, {"text_encoder.", false}, {"text_encoder_?.", false},
    {"te.", false}, {"te?.", false}, {"cond_stage_model.", false}, {"conditioner.embedders.0.", false},
    {"text_encoders.clip_l.", false}, {"text_encoders.t5xxl.", false}, {"text_encoders.umt5xxl.", false},
};
// clang-format on

static bool matches(const char *text, const char *pattern, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (text[i] != pattern[i] && pattern[i] != '?')
            return false;
    return true;
}

static bool take_prefix(td_text *text, const char *pattern)
{
    size_t length = strlen(pattern);
    if (length > text->length || !matches(text->data, pattern, length))
        return false;
    *text = (td_text){text->data + length, text->length - length};
    return true;
}

td_component td_flatten(td_buffer *key, td_text name)
{
    size_t encoder = 0;
    name = td_strip_wrappers(name);
    while (encoder < TD_COUNT(text_encoders) && !take_prefix(&name, text_encoders[encoder].prefix))
        encoder++;
    bool is_text = encoder < TD_COUNT(text_encoders);
    name = td_strip_wrappers(name);

    td_buffer_truncate(key, 0);
    td_buffer_append(key, name.data, name.length);
    for (size_t i = 0; i < key->length; i++)
        if (key->data[i] == '.')
            key->data[i] = '_';

    const char *text = td_buffer_text(key);
    if (td_starts_with(text, "text_model_encoder_") || td_starts_with(text, "resblocks_") ||
        (is_text && td_starts_with(text, "encoder_layers_")))
        return is_text && text_encoders[encoder].is_second ? TD_SECOND_CLIP : TD_CLIP;
    if (td_starts_with(text, "encoder_block_"))
        return TD_T5;
    return is_text ? TD_OTHER_TEXT_ENCODER : TD_MAIN_MODEL;
}

/* `middle` may lie in the key. */
static void rewrite(td_buffer *key, td_text head, td_text middle, const char *tail)
{
    td_buffer renamed = {.failed = key->failed};
    td_buffer_append(&renamed, head.data, head.length);
    td_buffer_append(&renamed, middle.data, middle.length);
    td_buffer_puts(&renamed, tail);
    td_buffer_free(key);
    *key = renamed;
}

static td_place place_of(char letter)
{
    return letter == 'q'   ? TD_PLACE_Q
           : letter == 'k' ? TD_PLACE_K
           : letter == 'v' ? TD_PLACE_V
                           : TD_PLACE_UNKNOWN;
}

static void rename_by(td_buffer *key, td_spelling *spelling, const renaming *row)
{
    const char *text = td_buffer_text(key);
    size_t head = strcspn(row->from, "*"), to_head = strcspn(row->to, "*");
    bool has_star = row->from[head];
    const char *suffix = row->from + head + has_star;
    size_t tail = strlen(suffix);
    if ((has_star ? key->length < head + tail : key->length != head) ||
        !matches(text, row->from, head) || !matches(text + key->length - tail, suffix, tail))
        return;
    const td_spelling *own = &row->spelling;
    if (own->share != TD_ALL_ROWS || own->swaps_halves || own->has_metas_order)
        *spelling = *own;
    const char *wildcard = strchr(suffix, '?');
    if (own->share != TD_ALL_ROWS && wildcard)
        spelling->place = place_of(text[key->length - strlen(wildcard)]);
    rewrite(key, (td_text){row->to, to_head}, (td_text){text + head, key->length - head - tail},
            row->to + to_head + has_star);
}

static td_spelling rename_by_all(td_buffer *key, const renaming *rows)
{
    td_spelling spelling = {0};
    for (; rows->from; rows++)
        rename_by(key, &spelling, rows);
    return spelling;
}

static bool take_digit(unsigned *digit, td_text *text)
{
    *digit = text->length ? (unsigned)(text->data[0] - '0') : 0;
    return *digit <= 9 && take_prefix(text, "?");
}

static void renumber_unet(td_buffer *key)
{
    for (size_t i = 0; i < TD_COUNT(unet_blocks); i++) {
        td_text rest = td_text_in(key);
        unsigned level, item;
        if (!take_prefix(&rest, unet_blocks[i].side) || !take_digit(&level, &rest) ||
            !take_prefix(&rest, unet_blocks[i].item) || !take_digit(&item, &rest))
            continue;
        char head[48];
        snprintf(head, sizeof head, "%s_%u_%u", unet_blocks[i].blocks,
                 3 * level + item + unet_blocks[i].first, unet_blocks[i].place);
        rewrite(key, td_text_of(head), rest, "");
        return;
    }
}

/* transformers 5 calls Mixtral's block_sparse_moe "mlp", and so do the adapters that it trains. */
static void rename_mixtral(td_buffer *key)
{
    static const char old[] = "_block_sparse_moe_";
    const char *text = td_buffer_text(key), *at = strstr(text, old);
    if (at)
        rewrite(key, (td_text){text, (size_t)(at - text)}, td_text_of("_mlp_"), at + strlen(old));
}

td_spelling td_translate(td_buffer *key, td_component component, const char *family)
{
    rename_by_all(key, any_family);
    if (component != TD_MAIN_MODEL)
        return component == TD_T5 ? (td_spelling){0} : rename_by_all(key, clip);
    for (size_t i = 0; family && i < TD_COUNT(dialects); i++) {
        if (strcmp(family, dialects[i].family) != 0)
            continue;
        if (dialects[i].rows == unet)
            renumber_unet(key);
        if (dialects[i].rows == llm)
            rename_mixtral(key);
        return rename_by_all(key, dialects[i].rows);
    }
    return (td_spelling){0};
}
