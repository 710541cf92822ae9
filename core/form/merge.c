#include "core/form/merge.h"

#include <stdlib.h>

#include "core/fit/fit.h"
#include "core/form/merger.h"
#include "core/model/side_json.h"
#include "core/quant/config.h"

typedef struct merge_query {
    const td_tensor_set *base;
    const td_lora *loras;
    size_t count;
} merge_query;

typedef struct merged_set {
    td_tensor_set set;
    uint64_t vocabulary; /* 0 if it is the base's */
    bool is_untied;
} merged_set;

static const char tie_key[] = "tie_word_embeddings";

/* ---- The embedding and the head ---- */

/* The one matrix with such a name; or NULL. */
static td_entry *find_only(const td_merger *m, const char *globs)
{
    td_entry *found = NULL;
    size_t count = 0;
    for (td_entry *e = m->entries; e < m->entries + m->count; e++)
        if (e->ndim == 2 && td_matches_any(e->name.data, globs) && !count++)
            found = e;
    return count == 1 ? found : NULL;
}

static void find_tables(td_merger *m)
{
    if (!m->family || strcmp(m->family, "llm") != 0)
        return;
    m->embedding = find_only(m, "*embed_tokens.weight *wte.weight *word_embeddings.weight "
                                "*tok_embeddings.weight *embed_in.weight token_embd.weight");
    m->head = find_only(m, "*lm_head.weight output.weight embed_out.weight");
}

static const char *name_head(td_arena *arena, const char *embedding)
{
    const char *nested = strstr(embedding, "language_model.model.");
    if (nested)
        return td_arena_printf(arena, "%.*slanguage_model.lm_head.weight",
                               (int)(nested - embedding), embedding);
    return td_matches_any(embedding, "token_embd.* tok_embeddings.*") ? "output.weight"
                                                                      : "lm_head.weight";
}

static void find_ties(td_merger *m)
{
    static const char tied_by_default[] =
        "gpt2 gpt_neo gpt_bigcode gemma* bloom falcon cohere* opt starcoder2";
    const json_t *stated = json_object_get(m->config, tie_key);
    if (!stated)
        stated = json_object_get(json_object_get(m->config, "text_config"), tie_key);
    const char *class =
        json_string_value(json_array_get(json_object_get(m->config, "architectures"), 0));
    if (json_is_false(stated))
        return;
    if (m->embedding)
        m->is_tied = stated || !m->head ||
                     td_matches_any(td_quant_text(m->config, "model_type", ""), tied_by_default);
    else
        m->has_unknown_ties = json_is_true(json_object_get(m->config, "is_encoder_decoder")) ||
                              (class && td_matches_any(class, "*LM* *Generation *PreTraining"));
}

/* A tied base gets a head of its own, which is dropped again if no adapter sets the two apart. */
static td_status add_head(bool *is_added, td_merger *m, td_error *err)
{
    find_tables(m);
    find_ties(m);
    if (!(*is_added = m->is_tied && !m->head))
        return TD_OK;
    td_entry head = *m->embedding;
    const char *name = name_head(m->context->arena, head.name.data);
    if (!name)
        return td_fail_memory(err);
    head.name = td_text_of(name);
    size_t at = td_set_seek(&(td_tensor_set){.count = m->count, m->entries}, head.name);
    memmove(m->entries + at + 1, m->entries + at, (m->count++ - at) * sizeof head);
    m->embedding += m->embedding >= m->entries + at;
    *(m->head = m->entries + at) = head;
    return TD_OK;
}

/* Trained tokens go to both tables, so they alone leave the two equal. */
static bool is_untied(const td_merger *m)
{
    if (!m->is_tied)
        return false;
    unsigned ways =
        m->changes[m->embedding - m->entries].all | m->changes[m->head - m->entries].all;
    return ways & ~(unsigned)TD_SETS_TOKENS || m->has_own_head_tokens;
}

/* ---- Planning ---- */

static int module_order(const void *a, const void *b)
{
    td_text x, y;
    td_ending_of(&x, a);
    td_ending_of(&y, b);
    int order = td_text_compare(x, y);
    return order ? order : td_tensor_order(a, b);
}

static td_status merge_adapter(td_merger *m, td_lora lora, td_error *err)
{
    TD_TRY(td_adapter_read(&m->adapter, lora, err));
    TD_TRY(td_model_hold(lora.model, m->context->arena, err));
    for (size_t i = 0; i < m->count; i++) {
        m->changes[i].own = 0;
        m->changes[i].is_base_layer = m->changes[i].is_copy = false;
    }
    TD_TRY(td_merger_index(m, err));
    TD_TRY(td_merge_whole_tensors(m, err));

    /* By name, a module's tensors may lie around those of a module within it. The arrays point to
     * this copy of them. */
    const td_model *model = lora.model;
    td_tensor *tensors = td_arena_alloc(m->context->arena, model->tensor_count * sizeof *tensors);
    if (!tensors)
        return td_fail_memory(err);
    size_t count = 0;
    for (size_t i = 0; i < model->tensor_count; i++)
        if (!td_is_whole_tensor(&model->tensors[i]))
            tensors[count++] = model->tensors[i];
    qsort(tensors, count, sizeof *tensors, module_order);
    return td_merge_deltas(m, tensors, count, err);
}

/* A model's kind comes from its stored names. Under a prefix lies perhaps one of several models, or
 * one that the prefix hid. */
static td_status find_family(td_merger *m, const td_tensor_set *set, td_error *err)
{
    m->family = m->base->kind.family;
    while (set->outer && !set->prefix.length)
        set = set->outer;
    if (!set->outer)
        return TD_OK;
    td_kind kind;
    td_merger_list(m);
    td_classify(&kind, m->tensors, m->count, NULL, m->context->arena);
    if (kind.family)
        m->family = kind.family;
    return td_arena_check(m->context->arena, err);
}

static td_status merge_all(merged_set *merged, td_merger *m, td_buffer *entries,
                           const merge_query *q, td_error *err)
{
    size_t room = q->base->count + 1;
    m->entries = td_buffer_extend(entries, room * sizeof *m->entries);
    m->tensors = calloc(room, sizeof *m->tensors);
    m->changes = calloc(room, sizeof *m->changes);
    if (!m->entries || !m->tensors || !m->changes)
        return td_fail_memory(err);
    for (; m->count < q->base->count; m->count++)
        m->entries[m->count] = td_set_at(q->base, m->count);
    if (strcmp(m->base->format, "gguf") != 0)
        TD_TRY(td_side_json_read(&m->config, m->base, "config.json", err));
    TD_TRY(find_family(m, q->base, err));
    bool is_head_added;
    TD_TRY(add_head(&is_head_added, m, err));

    for (size_t i = 0; i < q->count; i++) {
        m->lora_bit = 1u << i;
        td_status status = merge_adapter(m, q->loras[i], err);
        td_adapter_free(&m->adapter);
        if (status != TD_OK)
            return td_error_context(err, "LoRA '%.200s'", q->loras[i].model->id);
    }
    merged->vocabulary = m->vocabulary;
    merged->is_untied = is_untied(m);
    if (is_head_added && !merged->is_untied)
        *m->head = m->entries[--m->count];
    td_buffer_truncate(entries, m->count * sizeof *m->entries);
    return TD_OK;
}

static td_status make_merged(void *plan, const td_context *context, const void *what, td_error *err)
{
    const merge_query *q = what;
    merged_set *merged = plan;
    td_merger m = {context, q->base->model, .reader = td_reader_for(context)};
    td_buffer entries = {0};
    td_status status = merge_all(merged, &m, &entries, q, err);
    td_reader_close(&m.reader);
    td_sites_free(&m.sites);
    json_decref(m.config);
    free(m.tensors);
    free(m.changes);
    if (status == TD_OK)
        return td_set_derive(&merged->set, q->base, &entries, context->arena, err);
    td_buffer_free(&entries);
    return status;
}

static void hash_query(td_hash *hash, const void *what)
{
    const merge_query *q = what;
    td_set_hash(hash, q->base);
    for (size_t i = 0; i < q->count; i++) {
        td_hash_u64(hash, (uintptr_t)q->loras[i].model);
        td_hash_bytes(hash, &q->loras[i].scale, sizeof q->loras[i].scale);
    }
}

static uint64_t base_memory(const td_model *base, size_t entries)
{
    bool is_gguf = strcmp(base->format, "gguf") == 0;
    return entries * 2 * (sizeof(td_entry) + sizeof(td_tensor)) + td_fit_memory(base) +
           (is_gguf ? td_model_meta_memory(base) : td_side_json_memory(base));
}

/* One module may patch every expert of a layer. */
static uint64_t adapter_memory(const td_model *adapter, size_t entries)
{
    enum { BYTES_FOR_A_PATCH = 1536 };
    uint64_t patches = adapter->tensor_count;
    for (size_t i = 0; i < adapter->tensor_count && patches == adapter->tensor_count; i++)
        patches += strstr(adapter->tensors[i].name, "experts.") ? entries : 0;
    return patches * BYTES_FOR_A_PATCH + td_side_json_memory(adapter) +
           td_model_meta_memory(adapter);
}

uint64_t td_merge_memory(const td_model *base, const td_model *adapter)
{
    return base_memory(base, base->tensor_count) + adapter_memory(adapter, base->tensor_count);
}

static uint64_t query_memory(const void *what)
{
    const merge_query *q = what;
    uint64_t bytes = base_memory(q->base->model, q->base->count);
    for (size_t i = 0; i < q->count; i++)
        bytes += adapter_memory(q->loras[i].model, q->base->count);
    return bytes;
}

td_status td_set_merged(const td_tensor_set **set, const td_context *context,
                        const td_tensor_set *base, const td_lora *loras, size_t count,
                        td_error *err)
{
    static const td_plan_kind kind = {sizeof(merged_set), hash_query, query_memory, make_merged};
    const void *plan;
    TD_TRY(td_plan_get(&plan, context, &kind, &(merge_query){base, loras, count}, err));
    *set = plan;
    return TD_OK;
}

td_status td_merge_config(json_t *config, const td_tensor_set *merged, td_error *err)
{
    const merged_set *facts = (const merged_set *)merged;
    json_t *text = json_object_get(config, "text_config"), *levels[] = {config, text};
    int failed = 0;
    for (size_t i = 0; i < TD_COUNT(levels) && json_is_object(levels[i]); i++) {
        if (facts->is_untied)
            failed |= json_object_set_new(levels[i], tie_key, json_false());
        bool has_vocabulary = i || !json_is_object(text) || json_object_get(config, "vocab_size");
        if (facts->vocabulary && has_vocabulary)
            failed |= json_object_set_new(levels[i], "vocab_size",
                                          json_integer((json_int_t)facts->vocabulary));
    }
    return failed ? td_fail_memory(err) : TD_OK;
}
