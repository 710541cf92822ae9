/* The tables hold for transformers 5.27 and diffusers 0.43. They follow each class's
 * _keep_in_fp32_modules, the types of its parameters, and the names under which it saves them. */
#include "core/hub/loader.h"

#include "core/base/util.h"
#include "core/quant/config.h"

// clang-format off
/* Routers and recurrences, in any architecture. Leaving a tensor as stored is never wrong, since
 * the loader casts it; rounding one that the loader keeps is. */
static const char kept_everywhere[] =
    "*e_score_correction_bias *expert_bias *router_bias *balancing_biases *gate.weight* *gate.bias "
    "*gate.wg.weight *.A_log *.dt_bias *.sinks *inv_freq *points_scale";

static const struct {
    const char *types, *kept, *kept_in_f16;
} kept_by_type[] = {
    {"t5 mt5 umt5 udop pop2piano", "", "*.wo.*"},
    {"afmoe gpt_oss", "", "*norm*"},
    {"axk2 deepseek_v32 glm_moe_dsa mistral_large4*", "*rope.alpha *rotary_emb.alpha", "*weights_proj*"},
    {"longcat_flash", "", "*classifier.weight"},
    {"rwkv", "", "*time_decay *time_first"},
    {"blip-2 instructblip*", "", "*query_tokens *qformer*"},
    {"bailing_hybrid glm5_next*", "*conv1d* *hc_*", ""},
    {"hy_v4*", "*weights_proj* *lm_head*", ""},
    {"deepseek_v4", "", "*weights_proj* *compressor.w[gk]*"},
    {"inkling2_loop*", "*_gate_proj*", "*message_gate.*"},
    {"flint", "*softmax_offset", ""},
    {"dots3_note*", "*gate_weight", ""},
    {"muse_spark*", "*residual_gate*", ""},
    {"voxtral*", "*embed_positions*", ""},
    {"videoprism*", "*position_embedding*", ""},
    {"xlnet", "*rel_attn.* *mask_emb", ""},
    {"apertus1p5", "*_tokenizer.*", ""},
    {"kyutai_speech_to_text", "*codec_model*", ""},
    {"granite_speech5*", "*conv.norm*", ""},
    {"cohere_asr_v2", "*alignment_head*", ""},
    {"pocket_tts gradium_phonon_tts", "*latent_mean *latent_std *freqs", ""},
    {"*Transformer*Model *Transformer CosmosControlNetModel",
     "*time_embed* *time_proj* *scale_shift_table* *norm* *modulation* *rope* *pos_embed* "
     "*motion_synthesis_weight *history_key_scale *pooled_bias", ""},
};

static const char keeps_too_many[] =
    "deepseek_v4 ergo esmfold2 hy_v4* inkling* nemo_speechlm nemotron3_5_transcribe slanext "
    "weathernext2 *MiniMaxH3* *PH3* PAN2* RFD4*";

/* These architectures load one matrix for each expert. Others load one stacked tensor, which
 * quantizers split up. */
static const char with_separate_experts[] =
    "afmoe axk[12] bailing_hybrid beam cohere2_moe deepseek_v[234] deepseek_v32 dots1 dots3_note* "
    "ernie4_5_moe ernie4_5_vl_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe "
    "glm5_next* glm_moe_dsa hunyuan_v1_moe hy_v3 jamba kimi_k25 kimi_linear kolibri1* laguna "
    "lfm2_moe longcat_flash mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 minimax_m3_vl "
    "mistral_large4* mixtral nemotron_h* nllb-moe olmoe param2moe phimoe qwen2_moe qwen3_5_moe* "
    "qwen3_moe qwen3_next qwen3_omni_moe* qwen4_exp* qwen4_moe* sarvam_m* solar_open "
    "switch_transformers unlimited_ocr";

/* mlx-lm renames, transposes or offsets the tensors of other architectures. */
static const char same_in_mlx[] =
    "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 starcoder2 cohere cohere2 olmo2 "
    "granite smollm3 stablelm helium";

static const char of_a_quantizer[] =
    "*.scales *.qzeros *.g_idx *.SCB *.absmax *amax *.weight_scale* *.weight_zero_point "
    "*.weight_global_scale *.weight_shape *.weight_g_idx *.scale_weight *pre_quant_scale *smooth*";
// clang-format on

static bool is_dequantized(const td_entry *entry)
{
    return entry->weight && entry->values;
}

/* If a checkpoint was saved in 16 bits or fewer, its F32 tensors are F32 on purpose. */
static bool has_f32_on_purpose(const json_t *config, const td_tensor_set *set)
{
    const char *stated = td_quant_text(config, "dtype", td_quant_text(config, "torch_dtype", ""));
    bool says_16_bits = td_ends_with(stated, "float16");
    double wide = 0, narrow = 0;
    for (size_t i = 0; i < set->count; i++) {
        td_entry t = td_set_at(set, i);
        bool is_wide = (t.dtype == TD_F32 || t.dtype == TD_F64) && !is_dequantized(&t);
        if (td_dtype_is_real(t.dtype))
            *(is_wide ? &wide : &narrow) += (double)td_entry_elements(&t);
        says_16_bits |= t.dtype == TD_F16 || t.dtype == TD_BF16;
    }
    return says_16_bits && narrow > wide;
}

td_status td_loader_facts_init(td_loader_facts *facts, const json_t *config, td_dtype dtype,
                               const td_tensor_set *set, td_error *err)
{
    facts->dtype = dtype;
    facts->keeps_plain = td_config_has_type(config, keeps_too_many);
    facts->transposes_stacked_experts = td_config_has_type(config, "llama4* gpt_oss");
    facts->is_same_in_mlx =
        !td_config_type(config) || td_matches_any(td_config_type(config), same_in_mlx);
    /* A model with remote code is loaded into the same modules that the quantizer saw. */
    facts->reads_separate_experts = !td_config_type(config) ||
                                    json_object_get(config, "auto_map") ||
                                    td_config_has_type(config, with_separate_experts);
    facts->has_f32_on_purpose = has_f32_on_purpose(config, set);
    for (size_t i = 0; i < set->count; i++) {
        td_entry t = td_set_at(set, i);
        facts->is_quantized |= is_dequantized(&t);
        facts->is_mlx |= is_dequantized(&t) && td_starts_with(t.weight->scheme, "mlx");
    }
    td_buffer_puts(&facts->kept, kept_everywhere);
    for (size_t i = 0; i < TD_COUNT(kept_by_type); i++)
        if (td_config_has_type(config, kept_by_type[i].types))
            td_buffer_printf(&facts->kept, " %s %s", kept_by_type[i].kept,
                             dtype == TD_F16 ? kept_by_type[i].kept_in_f16 : "");
    return td_buffer_check(&facts->kept, err);
}

void td_loader_facts_free(td_loader_facts *facts)
{
    td_buffer_free(&facts->kept);
}

td_dtype td_loader_dtype(const td_loader_facts *facts, const td_entry *tensor)
{
    if (facts->dtype == TD_F32 || !td_dtype_is_real(tensor->dtype))
        return facts->dtype;
    bool is_plain = !is_dequantized(tensor) && td_dtypes[tensor->dtype].block_bytes > 1;
    if (td_matches_any(tensor->name.data, facts->kept.data))
        return is_plain ? TD_DTYPE_UNKNOWN : TD_F32;
    bool stays = facts->keeps_plain || (facts->has_f32_on_purpose && tensor->dtype == TD_F32);
    return is_plain && stays ? TD_DTYPE_UNKNOWN : facts->dtype;
}

/* Whether stacked experts have a plain model's name and axes. */
static bool is_plain_stack(const td_loader_facts *facts, const td_entry *tensor)
{
    const char *name = tensor->name.data;
    if (td_ends_with(tensor->stored->name,
                     "blocks")) /* td_set_unquantized renames those it knows */
        return !td_ends_with(name, "blocks");
    return td_matches_any(tensor->weight->scheme, "fp8 mxfp8 mxfp4") &&
           !td_ends_with(name, ".weight") && !facts->transposes_stacked_experts;
}

static const char *find_misfit(const td_loader_facts *facts, const td_entry *tensor)
{
    const char *name = tensor->name.data;
    if (facts->is_mlx && !facts->is_same_in_mlx)
        return "MLX's names and axes are not known to be transformers' for this model_type";
    if (tensor->stored->flags & TD_TENSOR_PACKED)
        return "it is one of torch's quantized tensors, whose modules a plain model lacks";
    if (!is_dequantized(tensor))
        return facts->is_quantized && td_matches_any(name, of_a_quantizer)
                   ? "it is a quantizer's, and no decoded weight has used it"
                   : NULL;

    bool is_stacked = tensor->ndim > 2 && strstr(name, "expert");
    if (is_stacked ? !is_plain_stack(facts, tensor)
                   : !td_ends_with(name, "weight") || strstr(name, "switch_mlp"))
        return "a plain model has it under another name, or with other axes";
    if (!facts->reads_separate_experts && td_matches_any(name, "*expert*[._][0-9]*"))
        return "this model_type is not known to read its experts one by one";
    return NULL;
}

td_status td_loader_check(const td_loader_facts *facts, const td_entry *tensor, td_error *err)
{
    const char *misfit = find_misfit(facts, tensor);
    return misfit ? td_fail(err, TD_UNSUPPORTED_CONVERSION, "tensor '%.200s' would not load: %s",
                            tensor->name.data, misfit)
                  : TD_OK;
}
