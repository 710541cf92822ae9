/* What PEFT saves beside its factors: whole tensors, and the rows of trained tokens. */
#include <inttypes.h>
#include <stdlib.h>

#include "core/form/merger.h"

static const char tokens_ending[] = ".token_adapter.trainable_tokens_delta";

bool td_is_whole_tensor(const td_tensor *tensor)
{
    td_ending ending = td_ending_of(&(td_text){0}, tensor);
    return ending == TD_ENDING_WEIGHT || ending == TD_ENDING_BIAS;
}

static bool take_suffix(td_text *text, const char *suffix)
{
    size_t length = strlen(suffix);
    bool has_it =
        text->length > length && !memcmp(text->data + text->length - length, suffix, length);
    text->length -= has_it ? length : 0;
    return has_it;
}

/* The base's tensor that has the same meaning, element for element. */
static td_status find_entry(td_entry **entry, td_merger *m, td_text module, const char *ending,
                            td_error *err)
{
    td_attachment found;
    TD_TRY(td_merger_attach(&found, m, &(td_module){.name = module}, err));
    const td_site *site = found.overlaps->site;
    td_spelling ours = found.spelling, theirs = site->spelling;
    if (ours.share != theirs.share || ours.swaps_halves != theirs.swaps_halves ||
        ours.has_metas_order != theirs.has_metas_order ||
        td_has_gguf_name(module) != td_has_gguf_name(site->module.name))
        return td_fail(err, TD_CANNOT_MERGE,
                       "the base may hold it in another order; use a base with the adapter's "
                       "names, as names=transformers gives for a GGUF");
    *entry = td_merger_find(m, site, ending);
    return *entry ? TD_OK : td_fail(err, TD_CANNOT_MERGE, "the base has no such tensor");
}

static td_entry *tied_to(const td_merger *m, const td_entry *entry)
{
    if (!m->is_tied)
        return NULL;
    return entry == m->embedding ? m->head : entry == m->head ? m->embedding : NULL;
}

static td_changes *changes_of(const td_merger *m, const td_entry *entry)
{
    return &m->changes[entry - m->entries];
}

static bool has_same_rows(const td_array *values, const td_entry *entry)
{
    return values->ndim && entry->ndim &&
           td_shapes_equal(values->shape + 1, values->ndim - 1u, entry->shape + 1, entry->ndim - 1);
}

/* ---- Whole tensors ---- */

static td_status replace(td_merger *m, td_entry *entry, const td_array *values, td_error *err)
{
    if (!td_shapes_equal(values->shape, values->ndim, entry->shape, entry->ndim)) {
        if (!td_is_token_table(entry) || !has_same_rows(values, entry) || !values->bytes)
            return td_fail_shapes(values, entry, err);
        m->vocabulary = values->shape[0];
    }
    if (values->dtype != entry->dtype &&
        !(td_dtype_is_real(values->dtype) && td_dtype_is_real(entry->dtype)))
        return td_fail(err, TD_CANNOT_MERGE, "it is %s, and cannot replace the base's %s",
                       td_dtypes[values->dtype].name, td_tensor_dtype_name(entry->stored));
    if (!entry->values)
        TD_TRY(td_entry_check(entry, err));
    TD_TRY(td_merger_claim(m, entry, TD_REPLACES, false, err));
    return td_entry_derive(entry, values, err);
}

static td_status merge_tensor(td_merger *m, const td_tensor *tensor, td_error *err)
{
    td_text module;
    td_ending_of(&module, tensor);
    const char *ending = tensor->name + module.length;
    bool is_base_layer = take_suffix(&module, ".base_layer");
    if (!take_suffix(&module, ".token_adapter") && !take_suffix(&module, ".modules_to_save"))
        take_suffix(&module, ".modules_to_save.default");

    td_entry *entry;
    const td_array *values;
    TD_TRY(find_entry(&entry, m, module, ending, err));
    TD_TRY(td_adapter_values(&values, m->context->arena, &m->adapter, tensor, err));
    changes_of(m, entry)->is_copy =
        !is_base_layer && td_peft_is_on(m->adapter.parts, "modules_to_save");
    changes_of(m, entry)->is_base_layer = is_base_layer;
    return replace(m, entry, values, err);
}

/* PEFT loads a base layer into the tensor that the embedding and the head share. A module to save
 * is a copy, which stands alone unless ensure_weight_tying is on. */
static td_status share_replacement(td_merger *m, const td_entry *entry, td_error *err)
{
    td_entry *other = tied_to(m, entry);
    if (!other || !(changes_of(m, entry)->own & TD_REPLACES) || changes_of(m, other)->own)
        return TD_OK;
    bool is_shared = changes_of(m, entry)->is_base_layer ||
                     td_peft_is_on(m->adapter.parts, "ensure_weight_tying");
    return is_shared ? replace(m, other, entry->values, err) : TD_OK;
}

static td_status check_vocabulary(const td_merger *m, td_error *err)
{
    const td_entry *tables[] = {m->embedding, m->head};
    for (size_t i = 0; i < TD_COUNT(tables); i++)
        if (tables[i] && tables[i]->shape[0] != m->vocabulary)
            return td_fail(err, TD_CANNOT_MERGE,
                           "it has %" PRIu64 " tokens, but no '%.*s' of that size; save it with "
                           "save_embedding_layers=True",
                           m->vocabulary, TD_SHOW(tables[i]->name));
    return TD_OK;
}

/* ---- Trained tokens ---- */

static int run_order(const void *left, const void *right)
{
    const td_row_run *a = left, *b = right;
    return (a->row > b->row) - (a->row < b->row);
}

static td_status set_rows(td_merger *m, td_entry *entry, const td_array *rows,
                          const json_t *indices, td_error *err)
{
    const td_array *values;
    TD_TRY(td_merger_values(&values, m, entry, err));
    if (!has_same_rows(rows, entry) || !rows->bytes)
        return td_fail_shapes(rows, entry, err);
    size_t count = json_array_size(indices);
    td_row_run *runs = td_arena_alloc(&m->adapter.arena, count * sizeof *runs);
    if (!runs)
        return td_fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        const json_t *index = json_array_get(indices, i);
        runs[i] = (td_row_run){
            json_is_integer(index) ? (uint64_t)json_integer_value(index) : UINT64_MAX, i, 1};
    }
    qsort(runs, count, sizeof *runs, run_order);
    bool fits = count == rows->shape[0];
    for (size_t i = 0; i < count; i++)
        fits &= runs[i].row < entry->shape[0] && (!i || runs[i].row != runs[i - 1].row);
    if (!fits)
        return td_fail(err, TD_CANNOT_MERGE,
                       "trainable_token_indices must list %" PRIu64
                       " different rows below %" PRIu64,
                       rows->shape[0], entry->shape[0]);
    TD_TRY(td_merger_claim(m, entry, TD_SETS_TOKENS, false, err));
    return td_entry_derive(entry, td_overlay(m->context, values, rows, runs, count), err);
}

/* With `follows`, it changes only a tied table that has no tokens of its own. */
static td_status merge_tokens(td_merger *m, const td_tensor *tensor, bool follows, td_error *err)
{
    td_text module = td_tensor_name(tensor), path;
    take_suffix(&module, tokens_ending);
    const td_peft *peft;
    TD_TRY(td_adapter_peft(&peft, &path, &m->adapter, module, err));
    const json_t *indices = json_object_get(peft->json, "trainable_token_indices");
    if (json_is_object(indices))
        TD_TRY(td_patterns_find(&indices, &peft->token_indices, path, err));

    td_entry *entry, own = td_entry_of(m->adapter.lora.model, tensor);
    const td_array *rows;
    TD_TRY(find_entry(&entry, m, module, ".weight", err));
    TD_TRY(td_merger_values(&rows, m, &own, err));
    if (follows) {
        entry = tied_to(m, entry);
        if (!entry || changes_of(m, entry)->own & TD_SETS_TOKENS)
            return TD_OK;
        if (changes_of(m, entry)->is_copy)
            return td_fail(
                err, TD_CANNOT_MERGE,
                "'%.*s' is tied to it and is also in modules_to_save; merge it with PEFT",
                TD_SHOW(entry->name));
    } else {
        m->has_own_head_tokens |= entry == m->head;
    }
    return set_rows(m, entry, rows, indices, err);
}

/* ---- Both ---- */

typedef enum pass { TENSORS, TOKENS, TIED_TOKENS } pass;

static td_status run_pass(td_merger *m, pass which, td_error *err)
{
    const td_model *model = m->adapter.lora.model;
    for (const td_tensor *t = model->tensors; t < model->tensors + model->tensor_count; t++) {
        if (td_ends_with(t->name, tokens_ending) != (which != TENSORS) || !td_is_whole_tensor(t))
            continue;
        if (!m->adapter.has_config)
            return td_fail(err, TD_CANNOT_MERGE,
                           "the tensor '%.200s' would be left over: it is no part of a LoRA, and "
                           "only a PEFT adapter may replace a tensor",
                           t->name);
        if ((which == TENSORS ? merge_tensor(m, t, err)
                              : merge_tokens(m, t, which == TIED_TOKENS, err)) != TD_OK)
            return td_error_context(err, "tensor '%.200s'", t->name);
    }
    return TD_OK;
}

td_status td_merge_whole_tensors(td_merger *m, td_error *err)
{
    uint64_t vocabulary = m->vocabulary;
    TD_TRY(run_pass(m, TENSORS, err));
    TD_TRY(share_replacement(m, m->embedding, err));
    TD_TRY(share_replacement(m, m->head, err));
    if (m->vocabulary != vocabulary) {
        TD_TRY(check_vocabulary(m, err));
        TD_TRY(td_merger_index(m, err));
    }
    TD_TRY(run_pass(m, TOKENS, err));
    return run_pass(m, TIED_TOKENS, err);
}
