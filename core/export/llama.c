#include "core/export/llama.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include "core/base/util.h"
#include "core/formats/limits.h"

typedef enum role { QUERY, KEY_VALUE, ATTENTION_OUT, UP, DOWN, VOCABULARY, FUSED } role;

/* A layer is known by one dotted part of its tensors' names. */
typedef struct layer_kind {
    const char *word;
    role role;
    const char *partner; /* the layer beside it that its size must agree with */
} layer_kind;

// clang-format off
static const layer_kind kinds[] = {
    /* Hugging Face */
    {"q_proj", QUERY, NULL}, {"k_proj", KEY_VALUE, "q_proj"}, {"v_proj", KEY_VALUE, "q_proj"},
    {"o_proj", ATTENTION_OUT, NULL},
    {"gate_proj", UP, "down_proj"}, {"up_proj", UP, "down_proj"}, {"down_proj", DOWN, NULL},
    {"embed_tokens", VOCABULARY, NULL}, {"lm_head", VOCABULARY, NULL},
    /* GGUF */
    {"attn_q", QUERY, NULL}, {"attn_k", KEY_VALUE, "attn_q"}, {"attn_v", KEY_VALUE, "attn_q"},
    {"attn_output", ATTENTION_OUT, NULL},
    {"ffn_gate", UP, "ffn_down"}, {"ffn_up", UP, "ffn_down"}, {"ffn_down", DOWN, NULL},
    {"ffn_gate_shexp", UP, NULL}, {"ffn_up_shexp", UP, "ffn_down_shexp"},
    {"ffn_down_shexp", DOWN, NULL},
    {"token_embd", VOCABULARY, NULL}, {"output", VOCABULARY, NULL},
    /* Meta's and Mistral's own files, and Mixtral's experts */
    {"wq", QUERY, NULL}, {"wk", KEY_VALUE, "wq"}, {"wv", KEY_VALUE, "wq"},
    {"wo", ATTENTION_OUT, NULL},
    {"w1", UP, "w2"}, {"w3", UP, "w2"}, {"w2", DOWN, NULL},
    {"tok_embeddings", VOCABULARY, NULL},
    /* Several projections, or several experts, in one tensor */
    {"qkv_proj", FUSED, NULL}, {"qkv", FUSED, NULL}, {"wqkv", FUSED, NULL}, {"Wqkv", FUSED, NULL},
    {"query_key_value", FUSED, NULL}, {"W_pack", FUSED, NULL}, {"c_attn", FUSED, NULL},
    {"in_proj_weight", FUSED, NULL}, {"in_proj_qkv", FUSED, NULL}, {"in_proj_qkvz", FUSED, NULL},
    {"kv_proj", FUSED, NULL}, {"kv_a_proj_with_mqa", FUSED, NULL}, {"kv_b_proj", FUSED, NULL},
    {"gate_up_proj", FUSED, NULL}, {"gate_up_proj_blocks", FUSED, NULL}, {"w13", FUSED, NULL},
    {"attn_qkv", FUSED, NULL}, {"attn_kv_a_mqa", FUSED, NULL}, {"attn_kv_b", FUSED, NULL},
    {"ffn_gate_exps", FUSED, NULL}, {"ffn_up_exps", FUSED, NULL}, {"ffn_down_exps", FUSED, NULL},
    {"ffn_gate_up_exps", FUSED, NULL},
};

/* Phi, OPT, GPT-J and their kin. Other families use these words for other things, so they count
 * only in a layer whose attention has q_proj and one of the first two. */
static const layer_kind kinds_of_opt[] = {
    {"dense", ATTENTION_OUT, NULL}, {"out_proj", ATTENTION_OUT, NULL},
    {"fc1", UP, "fc2"}, {"fc2", DOWN, NULL}, {"fc_in", UP, "fc_out"}, {"fc_out", DOWN, NULL},
};
// clang-format on

/* The head counts are those of the language model, and not of these. */
static const char *const other_towers[] = {"vision", "visual", "audio"};

/* The other tensors that a block may hold, by what follows its prefix. Every rank gets these
 * whole. */
static const char outside_the_cut[] =
    "input_layernorm.* post_attention_layernorm.* rotary_emb.*inv_freq inner_attention.rope.freqs "
    "self_attn_layer_norm.* encoder_attn_layer_norm.* final_layer_norm.* "
    "bias masked_bias *_ids ids mask causal_mask attention_mask";
static const char outside_in_gguf[] =
    "attn_norm.* attn_norm_2.* attn_post_norm.* attn_output_norm.* attn_rot_embd* ffn_norm.* "
    "ffn_post_norm.* ffn_pre_norm.* ffn_gate_inp*";
/* A router is kept whole too, unless it is as wide as the block. Then it gates the activation. */
static const char routers[] = "gate.* router.* shared_expert_gate.*";
/* These are kept whole if they are as wide as one head. */
static const char head_norms[] =
    "[qkv]_norm.weight [qkv]_norm.bias [qk]_layernorm.weight [qk]_layernorm.bias "
    "query_layernorm.weight key_layernorm.weight attn_[qk]_norm.weight attn_[qk]_norm.bias";

/* A tensor's name, as prefix + the kind's word + "." + member. */
typedef struct layer {
    const layer_kind *kind; /* NULL if the plan does not know it */
    td_text prefix, member;
} layer;

/* Goes through the entries whose names have one prefix. */
typedef struct run {
    const td_tensor_set *set;
    td_text prefix;
    size_t next;
} run;

static run run_of(const td_llama_plan *plan, td_text prefix)
{
    return (run){plan->set, prefix, td_set_seek(plan->set, prefix)};
}

static bool next_in_run(td_entry *entry, run *r)
{
    if (r->next == r->set->count)
        return false;
    *entry = td_set_at(r->set, r->next++);
    return td_text_starts_with(entry->name, r->prefix);
}

static bool is_other_tower(td_text prefix)
{
    for (size_t i = 0; i < TD_COUNT(other_towers); i++)
        if (memmem(prefix.data, prefix.length, other_towers[i], strlen(other_towers[i])))
            return true;
    return false;
}

/* The last tensor of this layer, which is its weight if it has a plain one. False if it has none.
 */
static bool find_layer(td_entry *last, const td_llama_plan *plan, td_text prefix,
                       const char *module, const char *word)
{
    char name[TD_MAX_NAME_BYTES + 32];
    snprintf(name, sizeof name, "%.*s%s%s.", (int)prefix.length, prefix.data, module, word);
    bool is_found = false;
    td_entry member;
    for (run r = run_of(plan, td_text_of(name)); next_in_run(&member, &r); is_found = true)
        *last = member;
    return is_found;
}

/* A client that decides on the attention with splits of its own expects the rest to stay whole. */
static bool has_attention_of_opt(const td_llama_plan *plan, td_text prefix, const char *module)
{
    td_entry tensor;
    return !find_layer(&tensor, plan, prefix, module, "o_proj") &&
           (find_layer(&tensor, plan, prefix, module, "dense") ||
            find_layer(&tensor, plan, prefix, module, "out_proj")) &&
           find_layer(&tensor, plan, prefix, module, "q_proj") &&
           !td_rank_find_split(plan->rank, tensor.name);
}

static bool is_in_layer_of_opt(const td_llama_plan *plan, const layer *l)
{
    if (is_other_tower(l->prefix))
        return false;
    if (l->kind->role == ATTENTION_OUT)
        return has_attention_of_opt(plan, l->prefix, "");
    td_text parent = td_parent_module(l->prefix);
    td_text module = {l->prefix.data + parent.length, l->prefix.length - parent.length};
    td_text prefix = td_text_is(module, "mlp.") ? parent : l->prefix;
    return has_attention_of_opt(plan, prefix, "self_attn.") ||
           has_attention_of_opt(plan, prefix, "attn.");
}

static const layer_kind *find_kind(const layer_kind *list, size_t count, td_text word)
{
    for (const layer_kind *kind = list; kind < list + count; kind++)
        if (word.length && word.data[0] == kind->word[0] && td_text_is(word, kind->word))
            return kind;
    return NULL;
}

static layer layer_of(const td_llama_plan *plan, const td_entry *tensor)
{
    layer found = {0};
    for (td_text word, rest = tensor->name; td_text_next(&word, &rest, '.');) {
        td_text member = rest.data ? rest : td_text_of("");
        /* In other families, "output" is a layer of each block, or has layers of its own. */
        if (td_text_is(word, "output") &&
            (memchr(member.data, '.', member.length) || strpbrk(tensor->name.data, "0123456789")))
            continue;
        td_text prefix = {tensor->name.data, (size_t)(word.data - tensor->name.data)};
        layer usual = {find_kind(kinds, TD_COUNT(kinds), word), prefix, member};
        layer of_opt = {find_kind(kinds_of_opt, TD_COUNT(kinds_of_opt), word), prefix, member};
        if (usual.kind)
            found = usual;
        else if (of_opt.kind && is_in_layer_of_opt(plan, &of_opt))
            found = of_opt;
    }
    return found;
}

static bool cuts_columns(const layer *l)
{
    return l->kind->role == ATTENTION_OUT || l->kind->role == DOWN;
}

/* The shape of the partner's weight, if that is a plain matrix; else NULL. */
static const uint64_t *partner_shape(const td_llama_plan *plan, const layer *l)
{
    char name[TD_MAX_NAME_BYTES + 32];
    if (!l->kind->partner)
        return NULL;
    snprintf(name, sizeof name, "%.*s%s.weight", (int)l->prefix.length, l->prefix.data,
             l->kind->partner);
    size_t at = td_set_seek(plan->set, td_text_of(name));
    if (at == plan->set->count)
        return NULL;
    td_entry weight = td_set_at(plan->set, at);
    bool is_plain = td_text_is(weight.name, name) && weight.ndim == 2 && weight.shape[1] > 1 &&
                    td_dtype_is_real(weight.dtype);
    return is_plain ? weight.shape : NULL;
}

static td_status fail_fused(td_error *err)
{
    return td_fail(err, TD_CANNOT_SPLIT,
                   "it is several projections fused into one, which equal parts would mix up; name "
                   "it in a split=, whose axis none keeps it whole");
}

static td_status fail_quantized(const td_llama_plan *plan, const td_entry *part, td_error *err)
{
    return td_fail(err, TD_CANNOT_SPLIT,
                   "plan=llama cuts plain weights and biases, and '%.200s' is packed, a scale or "
                   "something else; %sname the layer's tensors in a split=",
                   part->name.data,
                   plan->dequantizes ? "" : "add dtype= to cut the real values, or ");
}

/* A weight can be cut as stored only if whatever goes with it holds for every part of it. */
static td_status check_companions(const td_llama_plan *plan, const td_entry *weight, const layer *l,
                                  td_error *err)
{
    td_text stem = {weight->name.data, (size_t)(l->member.data - weight->name.data)};
    td_entry other;
    for (run r = run_of(plan, stem); next_in_run(&other, &r);)
        if (other.name.data != weight->name.data &&
            strcmp(other.name.data + stem.length, "bias") != 0 && td_entry_elements(&other) > 1 &&
            !td_rank_find_split(plan->rank, other.name))
            return fail_quantized(plan, &other, err);
    return TD_OK;
}

static td_status check_weight(const td_llama_plan *plan, const td_entry *weight, const layer *l,
                              td_error *err)
{
    td_class type_class = td_dtypes[weight->dtype].type_class;
    if (type_class == TD_CLASS_UNSIGNED || weight->dtype == TD_I32)
        return fail_quantized(plan, weight, err);
    if (weight->ndim != 2)
        return td_fail(err, TD_CANNOT_SPLIT,
                       "plan=llama expects a matrix here; name it in a split=");
    return plan->dequantizes ? TD_OK : check_companions(plan, weight, l, err);
}

static uint64_t count_heads(const td_llama_plan *plan, const layer *l)
{
    if (is_other_tower(l->prefix))
        return 0;
    return l->kind->role == KEY_VALUE ? plan->heads.key_value : plan->heads.query;
}

static td_status check_heads(const td_llama_plan *plan, const layer *l, uint64_t size,
                             td_error *err)
{
    uint64_t heads = count_heads(plan, l), parts = plan->rank->shard.parts;
    if (parts == 1)
        return TD_OK;
    if (!heads)
        return td_fail(err, TD_CANNOT_SPLIT,
                       "neither config.json nor the metadata gives its number of attention heads, "
                       "so one might be cut; put the model's config.json beside it, or name the "
                       "tensor in a split=");
    if (heads % parts != 0)
        return td_fail(err, TD_UNEVEN_SHARD,
                       "%" PRIu64 " ranks cannot share its %" PRIu64
                       " attention head%s evenly; take a "
                       "number of ranks that can, or keep it whole with split=GLOB:none",
                       parts, heads, td_plural(heads));

    const uint64_t *query = partner_shape(plan, l);
    uint64_t head_size = query && plan->heads.query ? query[0] / plan->heads.query : 0;
    if (size % heads != 0 || (head_size && size / parts % head_size != 0))
        return td_fail(err, TD_CANNOT_SPLIT,
                       "its size, %" PRIu64 ", does not fit the %" PRIu64 " attention head%s that "
                       "the model states; check config.json, or name the tensor in a split=",
                       size, heads, td_plural(heads));
    return TD_OK;
}

/* ---- Blocks ---- */

static bool is_attention(role r)
{
    return r <= ATTENTION_OUT;
}

/* How the names in a layer's block begin, after its prefix. GGUF has no level for blocks. */
static const char *block_mark(const layer *l)
{
    const char *word = l->kind->word;
    return td_starts_with(word, "attn_") ? "attn_" : td_starts_with(word, "ffn_") ? "ffn_" : "";
}

static td_status fail_unaccounted(const td_entry *stranger, td_error *err)
{
    return td_fail(err, TD_CANNOT_SPLIT,
                   "its block also holds '%.200s', and plan=llama does not know how that is cut; "
                   "name it in a split=, whose axis none keeps it whole",
                   stranger->name.data);
}

typedef struct block {
    bool has_input, has_output;
    uint64_t input_width, output_width; /* of the query or up projection, and of the last one */
    td_entry norms[2], router;          /* zeroed if absent. The narrowest norm, then the widest */
} block;

static void note_projection(block *b, const layer *l, const td_entry *tensor)
{
    *(cuts_columns(l) ? &b->has_output : &b->has_input) = true;
    if (!td_text_is(l->member, "weight") || tensor->ndim != 2)
        return;
    if (cuts_columns(l))
        b->output_width = tensor->shape[1];
    else if (l->kind->role != KEY_VALUE)
        b->input_width = tensor->shape[0];
}

/* Notes one tensor of the block that `l` is in, or returns false for one that is unknown. */
static bool account_for(block *b, const td_llama_plan *plan, const layer *l, const td_entry *other)
{
    const char *rest = other->name.data + l->prefix.length;
    layer its = layer_of(plan, other);
    if (its.kind && (its.prefix.length != l->prefix.length || its.kind->role == VOCABULARY))
        return true; /* it is in another block, which is checked separately */
    if (its.kind && its.kind->role != FUSED &&
        is_attention(its.kind->role) == is_attention(l->kind->role)) {
        note_projection(b, &its, other);
        return true;
    }
    if (td_rank_find_split(plan->rank, other->name))
        return true;
    if (other->ndim == 1 && td_matches_any(rest, head_norms)) {
        if (!b->norms[0].ndim || other->shape[0] < b->norms[0].shape[0])
            b->norms[0] = *other;
        if (!b->norms[1].ndim || other->shape[0] > b->norms[1].shape[0])
            b->norms[1] = *other;
        return true;
    }
    if (!is_attention(l->kind->role) && td_matches_any(rest, routers)) {
        b->router = other->ndim == 2 ? *other : b->router;
        return true;
    }
    if (*block_mark(l))
        return td_entry_elements(other) <= 1 || td_matches_any(rest, outside_in_gguf);
    bool is_per_head = other->ndim > 2 && other->shape[0] * other->shape[1] > 1;
    return td_entry_elements(other) <= 1 || (td_matches_any(rest, outside_the_cut) && !is_per_head);
}

/* A block that lacks its first or last projection may have it one level up, under any name. */
static td_status check_surroundings(const td_llama_plan *plan, const layer *l, td_error *err)
{
    td_text parent = td_parent_module(l->prefix);
    /* The level above a numbered module holds only other numbered modules. */
    bool is_numbered = l->prefix.length && isdigit((unsigned char)l->prefix.data[parent.length]);
    td_entry other;
    for (run r = run_of(plan, is_numbered ? l->prefix : parent); next_in_run(&other, &r);)
        if (other.ndim > 1 && td_dtype_is_real(other.dtype) && !layer_of(plan, &other).kind &&
            !td_rank_find_split(plan->rank, other.name))
            return fail_unaccounted(&other, err);
    return TD_OK;
}

static td_status check_block(const td_llama_plan *plan, const layer *l, td_error *err)
{
    char start[TD_MAX_NAME_BYTES + sizeof "attn_"];
    memcpy(start, l->prefix.data, l->prefix.length);
    char *start_end = stpcpy(start + l->prefix.length, block_mark(l));
    td_text prefix = {start, (size_t)(start_end - start)};
    block b = {0};
    td_entry other;
    for (run r = run_of(plan, prefix); next_in_run(&other, &r);)
        if (!account_for(&b, plan, l, &other))
            return fail_unaccounted(&other, err);

    /* The output projection is the surer measure, since q_proj may hold a gate too. */
    uint64_t width = b.output_width ? b.output_width : b.input_width;
    for (size_t i = 0; i < TD_COUNT(b.norms); i++)
        if (b.norms[i].ndim && b.norms[i].shape[0] != width / td_max(plan->heads.query, 1))
            return fail_unaccounted(&b.norms[i], err);
    if (b.router.ndim && b.router.shape[0] == b.input_width)
        return fail_unaccounted(&b.router, err);
    return b.has_input && b.has_output ? TD_OK : check_surroundings(plan, l, err);
}

static td_status check_size(const td_llama_plan *plan, const layer *l, uint64_t size, td_error *err)
{
    if (is_attention(l->kind->role))
        return check_heads(plan, l, size, err);
    /* GGUF's Phi-3 and GLM keep gate and up together, under the name of up. */
    const uint64_t *down = partner_shape(plan, l);
    return down && size == 2 * down[1] ? fail_fused(err) : TD_OK;
}

td_status td_llama_plan_cut(td_cut *cut, const td_llama_plan *plan, const td_entry *tensor,
                            td_error *err)
{
    layer l = layer_of(plan, tensor);
    *cut = (td_cut){0};
    if (!l.kind)
        return TD_OK;
    if (l.kind->role == FUSED)
        return fail_fused(err);

    if (td_text_is(l.member, "weight"))
        TD_TRY(check_weight(plan, tensor, &l, err));
    else if (!td_text_is(l.member, "bias") || tensor->ndim != 1)
        return td_entry_elements(tensor) > 1 ? fail_quantized(plan, tensor, err) : TD_OK;
    else if (cuts_columns(&l)) /* this bias is added once, to the sum over the ranks */
        return TD_OK;
    *cut = (td_cut){true, cuts_columns(&l)};
    TD_TRY(check_size(plan, &l, tensor->shape[cuts_columns(&l)], err));
    return l.kind->role == VOCABULARY || plan->rank->shard.parts == 1 ? TD_OK
                                                                      : check_block(plan, &l, err);
}

td_status td_llama_plan_init(td_llama_plan *plan, const td_context *context, td_error *err)
{
    for (size_t i = 0; i < plan->set->count; i++) {
        td_entry entry = td_set_at(plan->set, i);
        if (layer_of(plan, &entry).kind)
            return td_read_heads(&plan->heads, context, plan->set, err);
    }
    if (plan->rank->split_count)
        return TD_OK;
    return td_fail(err, TD_CANNOT_SPLIT,
                   "plan=llama knows none of its tensors' names; say how to cut them with split=");
}
