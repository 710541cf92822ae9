#include "core/form/unquantized.h"

#include "core/array/weights.h"
#include "core/model/side_json.h"
#include "core/quant/layer.h"

/* These architectures have Conv1D layers, which hold [in, out]. */
static const char with_conv1d[] = "gpt2 gpt-sw3 openai-gpt imagegpt decision_transformer clvp*";
static const char conv1d_weights[] =
    "*.c_attn.weight *.c_proj.weight *.c_fc.weight *.q_attn.weight *.kv_attn.weight";
/* Their quantizers always replace a Conv1D layer by a linear one, which holds [out, in]. */
static const char make_linear[] = "gptq gptq_v2 awq bitsandbytes-* fp8-inverse";

/* gpt-oss multiplies by its experts from the right, but their blocks run along the input. */
static const char expert_blocks[] = "*experts.gate_up_proj_blocks *experts.down_proj_blocks";

static bool is_decoded(const td_entry *entry, size_t ndim, const char *names)
{
    return entry->weight && entry->values && entry->ndim == ndim &&
           td_matches_any(entry->name.data, names);
}

/* ---- Which way round a Conv1D layer is stored ---- */

typedef enum order { UNKNOWN, IN_OUT, OUT_IN, MIXED } order;

/* The bias is as long as the output. */
static order order_by_bias(const td_entry *weight)
{
    td_text stem = {weight->stored->name, weight->stored->name_length};
    while (stem.length && stem.data[stem.length - 1] != '.')
        stem.length--;
    const td_tensor *bias = td_tensor_named(weight->model, stem, "bias");
    if (!bias || weight->shape[0] == weight->shape[1])
        return UNKNOWN;
    uint64_t outputs = td_tensor_elements(bias);
    return outputs == weight->shape[0] ? OUT_IN : outputs == weight->shape[1] ? IN_OUT : MIXED;
}

static order order_of_all(const td_tensor_set *set)
{
    unsigned all = UNKNOWN;
    for (const td_entry *entry = set->entries; entry < set->entries + set->count; entry++)
        if (is_decoded(entry, 2, conv1d_weights))
            all |= order_by_bias(entry);
    return (order)all;
}

/* Other quantizers may have scaled the weight where it lay. For a square one, only the model's
 * other layers can tell. */
static order order_of(const td_entry *weight, order all)
{
    order own = order_by_bias(weight);
    return own ? own : td_matches_any(weight->weight->scheme, make_linear) ? OUT_IN : all;
}

/* ---- The set ---- */

typedef struct restorer {
    td_arena *arena;
    bool is_gpt_oss, has_conv1d, has_own_code;
    order conv1d_order;
    bool differs;
} restorer;

static td_status restore(td_entry *entry, restorer *r, td_error *err)
{
    if (r->is_gpt_oss && is_decoded(entry, 3, expert_blocks)) {
        entry->name.length -= strlen("_blocks");
        if (!(entry->name.data = td_arena_text(r->arena, entry->name.data, entry->name.length)))
            return td_fail_memory(err);
    } else if (r->has_conv1d && is_decoded(entry, 2, conv1d_weights)) {
        order found = order_of(entry, r->conv1d_order);
        if (found == IN_OUT)
            return TD_OK;
        if (found != OUT_IN || r->has_own_code)
            return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                           "a plain model may hold '%.200s' or its transpose, since %s; export it "
                           "with dtype= and without names=",
                           entry->name.data,
                           r->has_own_code ? "auto_map names code of its own"
                                           : "no bias shows which way round it was quantized");
    } else {
        return TD_OK;
    }
    r->differs = true;
    return td_entry_derive(entry, td_transpose(r->arena, entry->values), err);
}

static td_status read_config(restorer *r, const td_model *model, td_error *err)
{
    json_t *config;
    TD_TRY(td_side_json_read(&config, model, "config.json", err));
    r->is_gpt_oss = !td_config_type(config) || td_config_has_type(config, "gpt_oss");
    r->has_conv1d = td_config_has_type(config, with_conv1d);
    r->has_own_code = td_quant_is_set(json_object_get(config, "auto_map"));
    json_decref(config);
    return TD_OK;
}

static bool may_differ(const td_tensor_set *set)
{
    for (const td_entry *entry = set->entries; entry < set->entries + set->count; entry++)
        if (is_decoded(entry, 3, expert_blocks) || is_decoded(entry, 2, conv1d_weights))
            return true;
    return false;
}

/* The plan stays zeroed if nothing differs. */
static td_status make_set(void *plan, const td_context *context, const void *what, td_error *err)
{
    const td_tensor_set *from = what;
    td_tensor_set *set = plan;
    restorer r = {context->arena, .conv1d_order = order_of_all(from)};
    if (!may_differ(from))
        return td_set_hold(from, r.arena, err);
    TD_TRY(read_config(&r, from->model, err));

    td_buffer entries = {0};
    td_status status = TD_OK;
    for (size_t i = 0; i < from->count && status == TD_OK; i++) {
        td_entry entry = from->entries[i];
        status = restore(&entry, &r, err);
        td_buffer_append(&entries, &entry, sizeof entry);
    }
    if (status != TD_OK || !r.differs) {
        td_buffer_free(&entries);
        return status != TD_OK ? status : td_set_hold(from, r.arena, err);
    }
    TD_TRY(td_set_derive(set, from, &entries, r.arena, err));
    set->outer = from; /* so that the names of codes and companions are still found */
    set->prefix = td_text_of("");
    return TD_OK;
}

static void hash_source(td_hash *hash, const void *from)
{
    td_set_hash(hash, from);
}

static uint64_t set_memory(const void *what)
{
    const td_tensor_set *from = what;
    return may_differ(from) ? 3 * sizeof(td_entry) * from->count + td_side_json_memory(from->model)
                            : 0;
}

td_status td_set_unquantized(const td_tensor_set **set, const td_context *context,
                             const td_tensor_set *from, td_error *err)
{
    static const td_plan_kind kind = {sizeof **set, hash_source, set_memory, make_set};
    const void *plan = NULL;
    if (from->entries)
        TD_TRY(td_plan_get(&plan, context, &kind, from, err));
    *set = plan && ((const td_tensor_set *)plan)->entries ? plan : from;
    return TD_OK;
}
