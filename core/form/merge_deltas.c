/* Adds each of an adapter's deltas to the base's tensors that it patches. */
#include <stdio.h>

#include "core/form/gguf.h"
#include "core/form/merger.h"
#include "core/quant/config.h"

/* A delta at one of its sites, and how the delta's rows become those of the site. */
typedef struct patch {
    td_merger *m;
    const td_delta *delta;
    const td_attachment *found;
    td_overlap overlap;
    bool swaps_halves;
    uint64_t heads; /* within each of which the rows change order; or 0 */
} patch;

/* ---- The order of rows ---- */

static td_status read_heads(td_merger *m, td_error *err)
{
    if (m->has_heads)
        return TD_OK;
    const json_t *text = json_object_get(m->config, "text_config"),
                 *config = text ? text : m->config;
    int64_t heads = td_quant_number(config, "num_attention_heads");
    int64_t key_heads = td_quant_number(config, "num_key_value_heads");
    if (strcmp(m->base->format, "gguf") == 0) {
        json_t *keys;
        td_status status =
            td_read_keys(&keys, m->base, "general.architecture llama.attention.head_count*", err);
        snprintf(m->architecture, sizeof m->architecture, "%s",
                 td_quant_text(keys, "general.architecture", ""));
        heads = td_quant_number(keys, "llama.attention.head_count");
        key_heads = td_quant_number(keys, "llama.attention.head_count_kv");
        json_decref(keys);
        TD_TRY(status);
    }
    m->heads[0] = (uint64_t)heads;
    m->heads[1] = (uint64_t)(key_heads ? key_heads : heads);
    m->has_heads = true;
    return TD_OK;
}

/* For a module that has llama.cpp's name on one side only. */
static td_status cross_formats(patch *p, td_error *err)
{
    td_merger *m = p->m;
    const td_module *site = &p->overlap.site->module;
    bool to_gguf = td_has_gguf_name(site->name);
    TD_TRY(read_heads(m, err));
    const char *architecture = to_gguf ? m->architecture : m->adapter.architecture;
    char name[256];
    snprintf(name, sizeof name, "%.*s.weight",
             TD_SHOW(to_gguf ? site->name : p->delta->module.name));
    td_gguf_name translated;
    if (!td_gguf_translate(&translated, architecture, td_text_of(name)) || p->delta->difference)
        return td_fail(err, TD_CANNOT_MERGE,
                       "it is not known how llama.cpp stores it for the architecture '%s'; use an "
                       "adapter and a base of one format",
                       architecture);
    if (!translated.is_permuted)
        return TD_OK;
    p->heads = m->heads[td_ends_with(name, "attn_k.weight")];
    if (p->heads && site->out % p->heads == 0 && site->out / p->heads % 2 == 0)
        return TD_OK;
    return td_fail(err, TD_CANNOT_MERGE,
                   "its rows must be reordered within each head, and the base gives no number of "
                   "heads that fits; put its config.json beside it");
}

static td_status find_order(patch *p, td_error *err)
{
    const td_site *site = p->overlap.site;
    td_spelling ours = p->found->spelling;
    const td_adapter *adapter = &p->m->adapter;
    p->swaps_halves =
        ours.swaps_halves != site->spelling.swaps_halves && site->module.out == 2 * site->module.in;
    if (ours.has_metas_order != site->spelling.has_metas_order)
        return td_fail(err, TD_CANNOT_MERGE,
                       "Meta's wq and wk may have their rows in another order than q_proj and "
                       "k_proj; use a base with the adapter's names");
    if (adapter->is_from_ollama && strcmp(adapter->architecture, "llama") == 0 &&
        td_matches_any(site->key.data, "*_attn_[qk]"))
        return td_fail(err, TD_CANNOT_MERGE,
                       "Ollama's converter reorders the wrong factor of q and k; use the PEFT "
                       "adapter, or convert that with llama.cpp");
    bool crosses = td_has_gguf_name(p->delta->module.name) != td_has_gguf_name(site->module.name);
    return crosses ? cross_formats(p, err) : TD_OK;
}

/* The overlap's rows of one of the delta's arrays, which has as many as the delta has outputs. */
static td_status take_rows(const td_array **rows, const patch *p, const td_array *array,
                           const td_entry *entry, td_error *err)
{
    const td_context *context = p->m->context;
    const td_overlap *overlap = &p->overlap;
    *rows = array;
    if (!overlap->rows && !p->swaps_halves && !p->heads)
        return TD_OK;
    uint64_t out = p->delta->module.out, half = out / 2;
    if (!array->ndim || array->shape[0] != out)
        return td_fail_shapes(array, entry, err);
    if (p->swaps_halves)
        array =
            td_overlay(context, array, array, (td_row_run[]){{0, half, half}, {half, 0, half}}, 2);
    if (p->heads)
        array = td_gguf_permute(context->arena, array, out / p->heads,
                                td_has_gguf_name(overlap->site->module.name));
    if (overlap->rows)
        array =
            td_slice_axis(context, array, 0, (td_axis_range){overlap->delta_row, overlap->rows, 1});
    return (*rows = array) ? TD_OK : td_fail_memory(err);
}

/* ---- Changing values. Each step gives NULL when out of memory ---- */

static const td_array *of_expert(const patch *p, const td_array *stack)
{
    const td_context *context = p->m->context;
    const td_array *one =
        td_slice_axis(context, stack, 0, (td_axis_range){p->overlap.expert, 1, 1});
    return td_reshape(context->arena, one, stack->shape + 1, 2);
}

static td_status add_product(const td_array **values, const patch *p, const td_entry *entry,
                             td_error *err)
{
    const td_context *context = p->m->context;
    const td_array *up = p->delta->up, *down = p->delta->down, *base = *values;
    if (p->found->experts && p->overlap.rows) {
        up = of_expert(p, up);
        down = of_expert(p, down);
    }
    if (!up || !down)
        return td_fail_memory(err);
    TD_TRY(take_rows(&up, p, up, entry, err));
    size_t axis = up->ndim - 2u; /* of the rows */
    if (p->found->is_transposed && down->ndim == up->ndim) {
        const td_array *inputs = td_swap_last_axes(context->arena, down);
        down = td_swap_last_axes(context->arena, up);
        if (!(up = inputs) || !down)
            return td_fail_memory(err);
    }

    /* A convolution of 1 by 1 and a linear layer are alike, and `down` may have its kernel flat. */
    uint64_t shape[TD_MAX_RANK] = {0};
    memcpy(shape, base->shape, base->ndim * sizeof *shape);
    shape[axis] = up->shape[axis + 1];
    if (base->ndim < up->ndim || !td_shapes_equal(up->shape, axis + 1, base->shape, axis + 1))
        return td_fail_shapes(up, entry, err);
    if (td_array_elements(down) / down->shape[0] != td_shape_elements(shape + 1, base->ndim - 1u) ||
        (down->ndim > 2 && base->ndim > 2 &&
         !td_shapes_equal(down->shape, down->ndim, shape, base->ndim)))
        return td_fail_shapes(down, entry, err);
    down = td_reshape(context->arena, down, shape, base->ndim);
    *values = td_add_product(context, base, up, down, p->delta->scale);
    return TD_OK;
}

static td_status renorm(const td_array **values, const patch *p, const td_entry *entry,
                        td_error *err)
{
    const td_context *context = p->m->context;
    const td_array *magnitudes = p->delta->magnitudes;
    uint64_t count = td_array_elements(magnitudes);
    if (!(magnitudes = td_reshape(context->arena, magnitudes, &count, 1)))
        return td_fail_memory(err);
    if (!p->delta->scales_inputs)
        TD_TRY(take_rows(&magnitudes, p, magnitudes, entry, err));
    else if (p->found->overlap_count > 1)
        return td_fail(err, TD_CANNOT_MERGE,
                       "its norms run through several of the base's tensors; use a base that has "
                       "them fused");
    size_t axis = p->delta->scales_inputs != p->found->is_transposed;
    if (magnitudes->shape[0] != (*values)->shape[axis])
        return td_fail_shapes(p->delta->magnitudes, entry, err);
    *values = td_renorm(context, *values, magnitudes, axis);
    return TD_OK;
}

static td_status add_difference(const td_array **values, const patch *p, const td_array *difference,
                                float scale, const td_entry *entry, td_error *err)
{
    TD_TRY(take_rows(&difference, p, difference, entry, err));
    if (!td_shapes_equal(difference->shape, difference->ndim, (*values)->shape, (*values)->ndim))
        return td_fail_shapes(difference, entry, err);
    *values = td_add_difference(p->m->context, *values, difference, scale);
    return TD_OK;
}

static td_status change_weight(const td_array **values, const patch *p, const td_entry *entry,
                               td_error *err)
{
    const td_delta *delta = p->delta;
    if (delta->difference)
        return add_difference(values, p, delta->difference, (float)p->m->adapter.lora.scale, entry,
                              err);
    TD_TRY(add_product(values, p, entry, err));
    return *values && delta->magnitudes ? renorm(values, p, entry, err) : TD_OK;
}

/* ---- Entries ---- */

static td_status change_entry(const patch *p, bool is_bias, td_error *err)
{
    td_merger *m = p->m;
    const td_overlap *overlap = &p->overlap;
    const td_module *site = &overlap->site->module;
    const char *ending = is_bias        ? ".bias"
                         : site->weight ? site->weight->name + site->name.length
                                        : ".weight";
    td_entry *entry = td_merger_find(m, overlap->site, ending);
    /* weight_v is only the direction of a weight. */
    if (!entry || strcmp(ending, ".weight_v") == 0)
        return td_fail(err, TD_CANNOT_MERGE, "the base's '%.*s' has no %s to add to",
                       TD_SHOW(site->name), is_bias ? "bias" : "weight that tensord can decode");
    const td_array *whole;
    TD_TRY(td_merger_values(&whole, m, entry, err));
    uint64_t rows = whole->ndim ? whole->shape[0] : 0;
    if (overlap->site_row + overlap->rows > rows)
        return td_fail(err, TD_CANNOT_MERGE, "the base's '%.*s' has too few rows",
                       TD_SHOW(entry->name));
    bool is_part = overlap->rows && overlap->rows < rows;
    TD_TRY(td_merger_claim(m, entry, is_part ? 1u << p->found->spelling.place : TD_PATCHES_ALL_ROWS,
                           !is_bias && p->delta->magnitudes, err));

    const td_array *values = whole;
    if (is_part && !(values = td_slice_axis(m->context, whole, 0,
                                            (td_axis_range){overlap->site_row, overlap->rows, 1})))
        return td_fail_memory(err);
    TD_TRY(is_bias ? add_difference(&values, p, p->delta->bias, p->delta->bias_scale, entry, err)
                   : change_weight(&values, p, entry, err));
    if (is_part)
        values = td_overlay(m->context, whole, values,
                            &(td_row_run){overlap->site_row, 0, overlap->rows}, 1);
    return td_entry_derive(entry, values, err);
}

static td_status merge_module(td_delta *delta, td_merger *m, const td_tensor *first,
                              const td_tensor *end, td_error *err)
{
    td_attachment found;
    TD_TRY(td_delta_read(delta, first, end, err));
    TD_TRY(td_merger_attach(&found, m, &delta->module, err));
    TD_TRY(td_delta_load(delta, m->context, &m->adapter, &found, &m->reader, err));
    for (size_t i = 0; i < found.overlap_count; i++) {
        patch p = {m, delta, &found, .overlap = found.overlaps[i]};
        TD_TRY(find_order(&p, err));
        if (delta->up || delta->difference)
            TD_TRY(change_entry(&p, false, err));
        if (delta->bias)
            TD_TRY(change_entry(&p, true, err));
    }
    return TD_OK;
}

td_status td_merge_deltas(td_merger *m, const td_tensor *tensors, size_t count, td_error *err)
{
    if (m->adapter.is_gguf)
        TD_TRY(read_heads(m, err));
    const char *ours = m->adapter.architecture, *theirs = m->architecture;
    if (*ours && *theirs && strcmp(ours, theirs) != 0)
        return td_fail(err, TD_CANNOT_MERGE,
                       "its general.architecture is %s, and the base's is %s; use the base that it "
                       "was trained on",
                       ours, theirs);
    td_delta delta;
    for (size_t first = 0; first < count; first += delta.module.tensors)
        if (merge_module(&delta, m, tensors + first, tensors + count, err) != TD_OK)
            return td_error_context(err, "module '%.*s'", TD_SHOW(delta.module.name));
    return TD_OK;
}
