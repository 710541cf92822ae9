/* The keys are those of the config classes of transformers 4.33 to 5.27, optimum 1.13 to 2.3,
 * AutoGPTQ 0.4 to 0.7, GPTQModel 1.0 to 7.7, AutoRound 0.4 to 0.9, AutoAWQ 0.1 to 0.2,
 * compressed-tensors 0.3 to 0.21, ModelOpt 0.49, AutoFP8 and mlx-lm 0.32. */
#include "core/quant/keys.h"

#include <strings.h>

#include "core/base/util.h"
#include "core/quant/layer.h"

/* Harmless under any method: the tensors show which layers are quantized, and settings for
 * activations do not affect weights. */
#define ANY_METHOD                                                                             \
    "quant_method dequantize modules_to_not_convert modules_to_convert ignore ignored_layers " \
    "ignore_patterns exclude_modules activation_scheme activation_scale_ub kv_cache_* "        \
    "_pre_quantization_dtype transformers_version provider quant_library "

/* These steer the search for codes, or choose a kernel at run time. */
#define GPTQ_AND_AWQ                                                                            \
    "method sym lm_head meta pack_dtype pack_impl activation runtime_format backend device "    \
    "damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse gptaq " \
    "foem v2 v2_alpha v2_memory_device hessian fallback failsafe moe mock_quantization "        \
    "parallel_packing offload_to_disk offload_to_disk_path scale_search_chunked_activations "   \
    "dataset tokenizer batch_size pad_token_id model_seqlen max_input_length "                  \
    "cache_block_outputs block_name_to_quantize module_name_preceding_first_block "             \
    "modules_in_block_to_quantize model_name_or_path model_file_base_name use_cuda_fp16 "       \
    "use_exllama disable_exllama disable_exllamav2 exllama_config "                             \
    "autoround_version iters lr minmax_lr nsamples n_samples seqlen amp scale_dtype "           \
    "train_bs gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning "                \
    "enable_quanted_input use_quant_input enable_norm_bias_tuning to_quant_block_names "        \
    "quant_block_list act_bits act_data_type act_dynamic act_group_size act_sym "

typedef struct key_set key_set;

/* A key whose value is checked too. */
typedef struct special_key {
    const char *key;
    const char *values;   /* the allowed strings, or NULL */
    const key_set *inner; /* or else the keys of the object that it holds */
    bool is_map;          /* it holds one such object for each name */
} special_key;

struct key_set {
    const char *applied, *harmless;
    const special_key *special; /* ends with a NULL key; or NULL */
};

#define SPECIAL(...) ((const special_key[]){__VA_ARGS__, {0}})

// clang-format off
/* GPTQModel's overrides for some layers. Other bits or groups show in the shapes. */
static const key_set overrides = {"bits group_size desc_act", GPTQ_AND_AWQ, NULL};

static const key_set gptq = {
    "bits group_size desc_act format checkpoint_format is_marlin_format",
    ANY_METHOD GPTQ_AND_AWQ,
    SPECIAL({"dynamic", NULL, &overrides, true}, {"data_type", "int", NULL, false})};

static const key_set awq = {
    "bits w_bit group_size q_group_size zero_point version format checkpoint_format",
    ANY_METHOD GPTQ_AND_AWQ "desc_act do_fuse fuse_max_seq_len modules_to_fuse",
    SPECIAL({"dynamic", NULL, &overrides, true}, {"data_type", "int", NULL, false})};

static const key_set fp8 = {
    "weight_block_size",
    ANY_METHOD "is_checkpoint_fp8_serialized act_per_tensor weight_per_tensor",
    SPECIAL({"fmt", "*e4m3* *e5m2*", NULL, false}, {"scale_fmt", "float* ue8m0", NULL, false},
            {"expert_dtype", "fp8 fp4", NULL, false}, {"store_dtype", "fp8", NULL, false})};

/* A layer's type and the kind of its scales show in its tensors. The size of its blocks does not. */
static const key_set fp8_overrides = {"bits format fmt weight_scale_method", GPTQ_AND_AWQ, NULL};

static const key_set gptqmodel_fp8 = {
    "weight_block_size",
    ANY_METHOD GPTQ_AND_AWQ "bits group_size desc_act activation_quant_method",
    SPECIAL({"weight_scale_semantics", "inverse multiplier", NULL, false},
            {"weight_scale_method", "tensor row block", NULL, false},
            {"format", "fp8 *e4m3* *e5m2*", NULL, false}, {"fmt", "*e4m3* *e5m2*", NULL, false},
            {"checkpoint_format", "fp8 *e4m3* *e5m2*", NULL, false},
            {"dynamic", NULL, &fp8_overrides, true})};

/* Each weight has its own quant_state, so no key here is needed. */
static const key_set bitsandbytes = {
    "",
    ANY_METHOD "load_in_[48]bit _load_in_[48]bit llm_int8_threshold llm_int8_skip_modules "
    "llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight bnb_4bit_compute_dtype "
    "bnb_4bit_quant_type bnb_4bit_use_double_quant bnb_4bit_quant_storage",
    NULL};

static const key_set weight_arguments = {
    "num_bits type symmetric strategy group_size block_structure actorder",
    "observer observer_kwargs scale_dtype zp_dtype",
    NULL};

static const key_set config_group = {
    "format", "targets input_activations output_activations",
    SPECIAL({"weights", NULL, &weight_arguments, false})};

static const key_set sparsity = {
    "", "targets ignore global_sparsity sparsity_structure registry_requires_subclass",
    SPECIAL({"format", "dense", NULL, false})};

static const key_set compressed_tensors = {
    "format",
    ANY_METHOD "version quantization_status global_compression_ratio run_compressed "
    "use_optimized_inference",
    SPECIAL({"config_groups", NULL, &config_group, true},
            {"sparsity_config", NULL, &sparsity, false})};

static const key_set modelopt_layer = {"quant_algo", "group_size", NULL};

static const key_set modelopt = {
    "quant_algo weight_block_size", ANY_METHOD "group_size producer",
    SPECIAL({"config_groups", NULL, &config_group, true},
            {"quantized_layers", NULL, &modelopt_layer, true})};

static const key_set mlx = {"bits group_size mode", ANY_METHOD, NULL};
static const key_set no_keys = {"", ANY_METHOD, NULL};

static const struct {
    const char *method;
    const key_set *keys;
} methods[] = {
    {"gptq", &gptq}, {"awq", &awq}, {"fp8", &fp8}, {"fbgemm_fp8", &no_keys}, {"mxfp4", &no_keys},
    {"bitsandbytes", &bitsandbytes}, {"compressed-tensors", &compressed_tensors},
    {"modelopt", &modelopt}, {"mlx", &mlx}, {"mxfp8", &fp8},
};
// clang-format on

enum { MAX_LISTED_BYTES = 400 };

static void note_unknown(td_buffer *unknown, const char *key, const json_t *value)
{
    if (unknown->length > MAX_LISTED_BYTES)
        return;
    td_buffer_printf(unknown, "%s'%.60s'", unknown->length ? ", " : "", key);
    if (json_is_string(value))
        td_buffer_printf(unknown, " (%.40s)", json_string_value(value));
}

static void collect_unknown(td_buffer *unknown, json_t *settings, const key_set *set);

static void check_key(td_buffer *unknown, const char *key, json_t *value, const key_set *set)
{
    if (!td_quant_is_set(value) || td_matches_any(key, set->applied) ||
        td_matches_any(key, set->harmless))
        return;
    const special_key *special = set->special;
    while (special && special->key && strcmp(special->key, key) != 0)
        special++;
    if (special && special->inner && json_is_object(value)) {
        if (!special->is_map)
            collect_unknown(unknown, value, special->inner);
        for (void *at = json_object_iter(value); special->is_map && at;
             at = json_object_iter_next(value, at))
            collect_unknown(unknown, json_object_iter_value(at), special->inner);
    } else if (!special || !special->values || !json_is_string(value) ||
               !td_matches_any(json_string_value(value), special->values)) {
        note_unknown(unknown, key, value);
    }
}

static void collect_unknown(td_buffer *unknown, json_t *settings, const key_set *set)
{
    for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at))
        check_key(unknown, json_object_iter_key(at), json_object_iter_value(at), set);
}

/* Beside the common settings, MLX has a key for each layer with that layer's settings, or true. */
static void collect_unknown_of_mlx(td_buffer *unknown, json_t *settings, const td_model *model)
{
    for (void *at = json_object_iter(settings); at; at = json_object_iter_next(settings, at)) {
        const char *key = json_object_iter_key(at);
        json_t *value = json_object_iter_value(at);
        if (json_object_get(value, "bits") || strchr(key, '.') ||
            td_tensor_named(model, td_text_of(key), ".weight"))
            collect_unknown(unknown, value, &mlx);
        else
            check_key(unknown, key, value, &mlx);
    }
}

static td_status refuse_unknown(td_buffer *unknown, const char *whose, td_error *err)
{
    td_status status = td_buffer_check(unknown, err);
    if (status == TD_OK && unknown->length)
        status = td_refuse(err, "tensord does not apply %.60s's setting %s", whose, unknown->data);
    td_buffer_free(unknown);
    return status;
}

td_status td_check_keys(json_t *settings, const char *known, const char *whose, td_error *err)
{
    td_buffer unknown = {0};
    collect_unknown(&unknown, settings, &(key_set){known, "", NULL});
    return refuse_unknown(&unknown, whose, err);
}

td_status td_check_settings(const td_quant_config *config, const td_model *model, td_error *err)
{
    if (!config->method)
        return TD_OK;
    size_t row = 0;
    while (row < TD_COUNT(methods) && strcasecmp(methods[row].method, config->method) != 0)
        row++;
    if (row == TD_COUNT(methods))
        return td_refuse(err, "tensord does not know the quant_method '%.60s'", config->method);

    td_buffer unknown = {0};
    const key_set *keys = methods[row].keys;
    if (strcmp(methods[row].method, "fp8") == 0 &&
        td_quant_is_set(json_object_get(config->settings, "weight_scale_semantics")))
        keys = &gptqmodel_fp8;
    if (keys == &mlx)
        collect_unknown_of_mlx(&unknown, config->settings, model);
    else
        collect_unknown(&unknown, config->settings, keys);
    /* GPTQModel's notes are free in form, but its loader looks there for settings too. */
    json_t *notes = json_object_get(config->settings, "meta");
    check_key(&unknown, "rotation", json_object_get(notes, "rotation"), &no_keys);
    return refuse_unknown(&unknown, config->method, err);
}
