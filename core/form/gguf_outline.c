#include "core/form/gguf_outline.h"

#include <stdio.h>

enum { MAX_HEAD_SIZE = 1 << 14 };

td_entry td_gguf_tensor(const td_gguf_outline *outline, const char *name)
{
    size_t at = td_set_seek(outline->set, td_text_of(name));
    bool is_found = at < outline->set->count && td_text_is(td_set_at(outline->set, at).name, name);
    return is_found ? td_set_at(outline->set, at) : (td_entry){0};
}

uint64_t td_gguf_tensor_count(const td_model *model)
{
    uint64_t count = 0;
    for (const td_tensor *t = model->tensors; t < model->tensors + model->tensor_count; t++)
        count += t->ndim == 3 ? td_min(t->shape[0], TD_MAX_TENSORS) : 1;
    return td_min(count, TD_MAX_TENSORS + 1);
}

/* Ollama's converter does not sign its files. But it alone writes certain keys, it sorts all keys,
 * and unlike llama.cpp's it gives the model no name. */
static bool is_ollamas(const td_meta *meta)
{
    static const char marks[] =
        "tokenizer.ggml.add_padding_token tokenizer.ggml.add_unknown_token "
        "llama.attention.head_dim "
        "gemma3.rope.local.freq_base gemma3.rope.global.freq_base gemma3.mm.tokens_per_image";
    bool is_sorted = true;
    const char *last = "";
    for (void *at = json_object_iter(meta->values); at;
         at = json_object_iter_next(meta->values, at)) {
        const char *key = json_object_iter_key(at);
        if (td_matches_any(key, marks))
            return true;
        is_sorted &= strcmp(last, key) < 0;
        last = key;
    }
    return is_sorted && !td_meta_find(meta, "general.name");
}

static td_status read_architecture(td_gguf_outline *o, const td_context *context, td_error *err)
{
    td_gguf_keys *keys = &o->keys;
    TD_TRY(td_set_metadata(&keys->meta, context, o->set, (td_text){0}, err));
    keys->prefix = "general.";
    td_text word = td_gguf_word(keys, "architecture", NULL);
    if (!td_text_is(td_gguf_word(keys, "type", "model"), "model"))
        td_gguf_refuse_key(keys, "type", "so it is not a whole model");
    TD_TRY(td_gguf_keys_check(keys, err));

    const char *name = td_arena_printf(context->arena, "%.*s", TD_SHOW(word));
    keys->prefix = td_arena_printf(context->arena, "%.*s.", TD_SHOW(word));
    if (!name || !keys->prefix)
        return td_fail_memory(err);
    o->sizes[TD_SIZE_EXPERTS] = td_gguf_count(keys, "expert_count", 0);
    TD_TRY(td_gguf_find_architecture(&o->architecture, name, o->sizes[TD_SIZE_EXPERTS], err));
    if (!o->architecture->experts_key != !o->sizes[TD_SIZE_EXPERTS])
        td_gguf_refuse_key(keys, "expert_count", "which does not fit its architecture");

    /* Every Gemma 3 of Ollama's first converter lacks the epsilon. */
    o->is_ollamas =
        is_ollamas(keys->meta) ||
        (!strcmp(name, "gemma3") && !td_gguf_key(keys, "attention.layer_norm_rms_epsilon"));
    return TD_OK;
}

/* ---- Sizes ---- */

static uint64_t read_size(td_gguf_outline *o, const char *name, uint64_t fallback)
{
    uint64_t size = td_gguf_count(&o->keys, name, fallback);
    if (!size)
        td_gguf_refuse_key(&o->keys, name, "and must be above 0");
    return td_max(size, 1);
}

/* Of a matrix, or of each in a stack. One that is absent or empty gives 1, and fails later. */
static uint64_t rows_of(const td_gguf_outline *o, const char *name)
{
    td_entry entry = td_gguf_tensor(o, name);
    return entry.ndim < 2 ? 1 : td_max(entry.shape[entry.ndim - 2], 1);
}

static void read_sizes(td_gguf_outline *o)
{
    uint64_t *sizes = o->sizes;
    o->blocks = read_size(o, "block_count", TD_NO_COUNT);
    sizes[TD_SIZE_WIDTH] = read_size(o, "embedding_length", TD_NO_COUNT);
    o->heads = read_size(o, "attention.head_count", TD_NO_COUNT);
    o->kv_heads = read_size(o, "attention.head_count_kv", o->heads);
    uint64_t head = read_size(o, "attention.key_length", sizes[TD_SIZE_WIDTH] / o->heads);
    sizes[TD_SIZE_HEAD] = head;
    sizes[TD_SIZE_Q] = o->heads * head;
    sizes[TD_SIZE_KV] = o->kv_heads * head;
    sizes[TD_SIZE_QKV] = sizes[TD_SIZE_Q] + 2 * sizes[TD_SIZE_KV];
    sizes[TD_SIZE_VOCABULARY] = rows_of(o, "token_embd.weight");
    sizes[TD_SIZE_EXPERT_MLP] = rows_of(o, "blk.0.ffn_gate_exps.weight");

    unsigned traits = o->architecture->traits;
    if (traits & TD_GGUF_GPT2) { /* whose converter guesses both of these keys */
        sizes[TD_SIZE_MLP] = rows_of(o, "blk.0.ffn_up.weight");
        sizes[TD_SIZE_CONTEXT] = rows_of(o, "position_embd.weight");
    } else {
        sizes[TD_SIZE_MLP] =
            read_size(o, "feed_forward_length",
                      traits & TD_GGUF_EXPERT_MLP ? sizes[TD_SIZE_EXPERT_MLP] : TD_NO_COUNT);
    }
    sizes[TD_SIZE_GATE_UP] = 2 * sizes[TD_SIZE_MLP];

    if (o->heads % o->kv_heads || (traits & TD_GGUF_GPT2 && o->heads != o->kv_heads))
        td_gguf_refuse_key(&o->keys, "attention.head_count_kv", "which does not fit its heads");
    if (head > MAX_HEAD_SIZE || read_size(o, "attention.value_length", head) != head ||
        (traits & TD_GGUF_PERMUTED && head % 2) ||
        (traits & TD_GGUF_GPT2 && sizes[TD_SIZE_Q] != sizes[TD_SIZE_WIDTH]))
        td_gguf_refuse_key(&o->keys, "attention.key_length",
                           "and transformers cannot have heads of that size beside its "
                           "value_length and embedding_length");
    /* It stores w2 as up and w3 as down. Where those differ in shape, the shapes give that away. */
    if (o->is_ollamas && sizes[TD_SIZE_EXPERTS] && !(traits & TD_GGUF_EXPERT_MLP) &&
        sizes[TD_SIZE_MLP] == sizes[TD_SIZE_WIDTH])
        td_gguf_refuse_key(&o->keys, "feed_forward_length",
                           "so nothing shows whether Ollama has swapped the experts' matrices");
}

/* ---- Tensors ---- */

static td_status check_shape(const td_gguf_outline *o, const td_entry *entry,
                             const td_gguf_place *place, td_error *err)
{
    uint64_t shape[3];
    size_t ndim = 0;
    if (strchr(place->module->name, '#'))
        shape[ndim++] = o->sizes[TD_SIZE_EXPERTS];
    shape[ndim++] = o->sizes[place->module->rows];
    if (place->module->columns && !place->is_bias)
        shape[ndim++] = o->sizes[place->module->columns];
    if (td_shapes_equal(entry->shape, entry->ndim, shape, ndim))
        return TD_OK;

    td_buffer text = {0};
    td_append_shape(&text, entry->shape, entry->ndim);
    td_buffer_puts(&text, ", but its metadata calls for ");
    td_append_shape(&text, shape, ndim);
    td_status status = td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                               "tensor '%.*s' has the shape %.300s; convert the model again",
                               TD_SHOW(entry->name), td_buffer_text(&text));
    td_buffer_free(&text);
    return status;
}

static td_status check_stored(td_gguf_outline *o, const td_entry *entry, td_error *err)
{
    const td_gguf_architecture *architecture = o->architecture;
    td_gguf_place place;
    if (!td_gguf_locate(&place, architecture, entry->name)) {
        if (architecture->left_out && td_matches_any(entry->name.data, architecture->left_out))
            return TD_OK;
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE, "tensor '%.*s' has no place in a %s",
                       TD_SHOW(entry->name), architecture->class_name);
    }
    if (place.block >= o->blocks)
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "tensor '%.*s' is past its block_count of %" PRIu64
                       "; convert the model again",
                       TD_SHOW(entry->name), o->blocks);
    if (entry->dtype != TD_DTYPE_UNKNOWN && !td_dtype_is_real(entry->dtype))
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE, "tensor '%.*s' is %s, and not weights",
                       TD_SHOW(entry->name), td_dtypes[entry->dtype].name);
    o->biases |= place.is_bias ? place.module->bias : 0;
    return check_shape(o, entry, &place, err);
}

static td_status require(const td_gguf_outline *o, const char *prefix, const td_gguf_module *list,
                         td_error *err)
{
    for (; list && list->stored; list++)
        for (int is_bias = 0; is_bias <= !!(list->bias & o->biases); is_bias++) {
            char name[sizeof(td_gguf_name)];
            snprintf(name, sizeof name, "%s%s.%s", prefix, list->stored,
                     is_bias ? "bias" : "weight");
            if (!td_gguf_tensor(o, name).name.data && strcmp(name, "output.weight") != 0)
                return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                               "tensor '%s' is missing, and transformers would make it up; convert "
                               "the model again",
                               name);
        }
    return TD_OK;
}

static td_status require_all(const td_gguf_outline *o, td_error *err)
{
    TD_TRY(require(o, "", o->architecture->outer, err));
    for (uint64_t block = 0; block < o->blocks; block++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "blk.%" PRIu64 ".", block);
        for (size_t i = 0; i < TD_GGUF_MAX_GROUPS; i++)
            TD_TRY(require(o, prefix, o->architecture->block[i], err));
    }
    return TD_OK;
}

td_status td_gguf_outline_read(td_gguf_outline *o, const td_context *context,
                               const td_tensor_set *set, td_error *err)
{
    *o = (td_gguf_outline){.set = set};
    TD_TRY(read_architecture(o, context, err));
    read_sizes(o);
    TD_TRY(td_gguf_keys_check(&o->keys, err));
    if (td_gguf_tensor_count(set->model) > TD_MAX_TENSORS)
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE, "its experts would be over %d tensors",
                       TD_MAX_TENSORS);

    /* Or a missing embedding would be reported as the wrong shape of the head. */
    TD_TRY(require(o, "", o->architecture->outer, err));
    o->biases = o->architecture->biases;
    for (size_t i = 0; i < set->count; i++) {
        td_entry entry = td_set_at(set, i);
        TD_TRY(check_stored(o, &entry, err));
    }
    if (o->biases & o->architecture->optional_biases & TD_BIAS_ATTENTION)
        o->biases |= TD_BIAS_ATTENTION; /* config.json has one switch for all four */
    o->is_tied = !td_gguf_tensor(o, "output.weight").name.data;
    return require_all(o, err);
}
