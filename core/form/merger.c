#include "core/form/merger.h"

#include <stdio.h>

#include "core/fit/fit.h"

void td_merger_list(td_merger *m)
{
    for (size_t i = 0; i < m->count; i++) {
        const td_entry *e = &m->entries[i];
        m->tensors[i] = (td_tensor){e->name.data, e->shape, .name_length = (uint16_t)e->name.length,
                                    .dtype = (uint8_t)e->dtype, .ndim = (uint8_t)e->ndim};
    }
}

td_status td_merger_index(td_merger *m, td_error *err)
{
    td_merger_list(m);
    td_sites_free(&m->sites);
    m->sites = (td_sites){
        .family = td_fit_spelling(m->adapter.lora.model, m->family, m->tensors, m->count)};
    return td_sites_index(&m->sites, m->tensors, m->count, err);
}

static td_status fail_sizes(const td_module *given, const td_module *weight, td_error *err)
{
    td_buffer text = {0};
    td_append_matrix(&text, given->out ? given->out : given->length, given->in);
    td_buffer_puts(&text, " does not fit the base's");
    td_append_matrix(&text, weight->out ? weight->out : weight->length, weight->in);
    td_status status =
        td_fail(err, TD_CANNOT_MERGE, "its shape%s; use the base that it was trained on",
                td_buffer_text(&text));
    td_buffer_free(&text);
    return status;
}

td_status td_merger_attach(td_attachment *found, td_merger *m, const td_module *module,
                           td_error *err)
{
    TD_TRY(td_check_cancelled(&m->context->cancel, err));
    TD_TRY(td_attach(found, &m->sites, module, err));
    bool is_raw_gguf = m->embedding && td_text_is(m->embedding->name, "token_embd.weight");
    if (found->outcome == TD_SKIPPED)
        return td_fail(err, TD_CANNOT_MERGE,
                       "it is for a text encoder's layer that the base lacks; use a base that "
                       "bundles it, or a LoRA without such tensors");
    if (found->outcome == TD_ABSENT)
        return td_fail(err, TD_CANNOT_MERGE, "the base has no such module; %s",
                       is_raw_gguf && !m->adapter.is_gguf ? "try names=transformers"
                                                          : "use the base that it was trained on");
    if (found->outcome > TD_MATCHED_BY_NAME)
        return fail_sizes(module, &found->weight, err);
    return found->doubt ? td_fail(err, TD_CANNOT_MERGE, "%s", found->doubt) : TD_OK;
}

td_entry *td_merger_find(const td_merger *m, const td_site *site, const char *ending)
{
    char name[TD_MAX_NAME_BYTES + 1];
    snprintf(name, sizeof name, "%.*s%s", (int)site->module.name.length, site->module.name.data,
             ending);
    const td_tensor *tensor = td_tensors_find(m->tensors, m->count, td_text_of(name));
    return tensor ? &m->entries[tensor - m->tensors] : NULL;
}

bool td_is_token_table(const td_entry *entry)
{
    return td_matches_any(entry->name.data,
                          "*embed_tokens.weight *wte.weight *word_embeddings.weight *shared.weight "
                          "*.embeddings.weight *tok_embeddings.weight token_embd.weight "
                          "*embed_in.weight embed_out.weight *lm_head.weight *lm_head.bias "
                          "output.weight *predictions.decoder.weight *lm_head.decoder.weight");
}

td_status td_merger_claim(td_merger *m, const td_entry *entry, unsigned ways, bool is_dora,
                          td_error *err)
{
    td_changes *changes = &m->changes[entry - m->entries];
    bool follows_another = changes->loras & ~m->lora_bit;
    const char *why = NULL;
    if (changes->own & ways)
        why = "is changed by another of its modules too; keep one of the two";
    else if (follows_another && (is_dora || changes->has_dora))
        why = "has a DoRA and a second adapter, which tools combine in different ways; merge one "
              "at a time with convert";
    else if (follows_another && ways == TD_REPLACES)
        why = "would be replaced, and lose what an earlier adapter did to it; put this one first";
    else if (m->has_unknown_ties && td_is_token_table(entry))
        why = "may be tied to other tensors, and only a decoder-only model can be untied; merge it "
              "with PEFT";
    if (why)
        return td_fail(err, TD_CANNOT_MERGE, "the base's '%.*s' %s", TD_SHOW(entry->name), why);
    changes->loras |= m->lora_bit;
    changes->own |= (uint8_t)ways;
    changes->all |= (uint8_t)ways;
    changes->has_dora |= is_dora;
    return TD_OK;
}

td_status td_merger_values(const td_array **values, const td_merger *m, const td_entry *entry,
                           td_error *err)
{
    if (!entry->values)
        TD_TRY(td_entry_check(entry, err));
    bool is_known = entry->values || entry->stored->flags & TD_TENSOR_PACKED ||
                    td_can_convert(entry->dtype, TD_TO_F32);
    if (is_known && !(*values = td_entry_values(m->context->arena, entry)))
        return td_fail_memory(err);
    if (is_known && td_dtype_is_real((*values)->dtype) && (*values)->dtype != TD_F64)
        return TD_OK;
    return td_fail(
        err, TD_CANNOT_MERGE, "'%.*s' is %s, and a merge computes in F32; convert it to f32 first",
        TD_SHOW(entry->name),
        is_known ? td_dtypes[(*values)->dtype].name : td_tensor_dtype_name(entry->stored));
}

td_status td_fail_shapes(const td_array *given, const td_entry *entry, td_error *err)
{
    td_buffer text = {0};
    td_append_shape(&text, given->shape, given->ndim);
    td_buffer_printf(&text, " does not fit the base's '%.*s' ", TD_SHOW(entry->name));
    td_append_shape(&text, entry->shape, entry->ndim);
    td_status status =
        td_fail(err, TD_CANNOT_MERGE, "the shape %s; use the base that it was trained on",
                td_buffer_text(&text));
    td_buffer_free(&text);
    return status;
}
