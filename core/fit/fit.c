#include "core/fit/fit.h"

#include <inttypes.h>

#include "core/base/util.h"

/* The first module with a given outcome, and what the base has in its place. */
typedef struct example {
    td_module patch, weight;
} example;

static bool is_unknown(const td_kind *kind)
{
    return strcmp(kind->name, "unknown") == 0 || td_ends_with(kind->name, ":unknown");
}

static bool same_family(const td_kind *a, const td_kind *b)
{
    return a->family && b->family && strcmp(a->family, b->family) == 0;
}

/* Whether the first is a delta and the second a base. If not, fit->why says so. */
static bool can_compare(td_fit *fit, const td_kind *delta, const td_kind *base)
{
    if (!delta->is_delta)
        td_buffer_printf(&fit->why, "this model is %s, not a LoRA or another delta%s", delta->name,
                         base->is_delta ? "; ask the other way round" : "");
    else if (base->is_delta)
        td_buffer_printf(&fit->why, "the base is %s, itself a delta; name a whole model",
                         base->name);
    return delta->is_delta && !base->is_delta;
}

static void compare_kinds(td_fit *fit, const td_kind *delta, const td_kind *base)
{
    if (is_unknown(delta) || is_unknown(base)) {
        td_buffer_printf(&fit->why, "the family of the %s is unknown; compare with the base itself",
                         is_unknown(delta) ? "delta" : "base");
        return;
    }
    bool fits = same_family(delta, base) && !td_starts_with(base->name, "controlnet:");
    fit->verdict = fits ? TD_FITS : TD_DOES_NOT_FIT;
    td_buffer_printf(
        &fit->why, "%s%s is %s %s%s", delta->name,
        delta->is_declared ? ", going by its metadata," : "", fits ? "for" : "not for", base->name,
        fits ? "; a family may have several sizes, which only the base itself shows" : "");
}

td_status td_fit_family(td_fit *fit, const td_model *delta, const char *family, td_error *err)
{
    *fit = (td_fit){0};
    td_kind base;
    TD_TRY(td_kind_parse(&base, family, err));
    if (can_compare(fit, &delta->kind, &base))
        compare_kinds(fit, &delta->kind, &base);
    return td_buffer_check(&fit->why, err);
}

static void append_size(td_buffer *why, const char *lead, const td_module *module)
{
    if (module->out || module->in) {
        td_buffer_puts(why, lead);
        td_append_matrix(why, module->out, module->in);
    } else if (module->length || module->bias_length) {
        td_buffer_printf(why, "%s [%" PRIu64 "]", lead,
                         td_max(module->length, module->bias_length));
    }
}

static void explain_counts(td_fit *fit, const example *examples)
{
    static const char *const phrases[TD_OUTCOME_COUNT] = {
        [TD_MATCHED_BY_NAME] = "matched by name alone",
        [TD_WIDENS_INPUT] = "widening the input, as control LoRAs do",
        [TD_WRONG_SHAPE] = "of the wrong shape",
        [TD_ABSENT] = "absent from the base",
        [TD_SKIPPED] = "more, not counted, for text encoder layers that the base lacks",
    };
    td_buffer *why = &fit->why;
    size_t targets = td_fit_targets(fit);
    td_buffer_printf(why, "%zu of %zu %s", td_fit_matched(fit), targets,
                     targets == 1 ? "module attaches" : "modules attach");
    for (size_t outcome = TD_MATCHED_BY_NAME; outcome < TD_OUTCOME_COUNT; outcome++) {
        const example *e = &examples[outcome];
        if (!fit->counts[outcome])
            continue;
        td_buffer_printf(why, "; %zu %s: ", fit->counts[outcome], phrases[outcome]);
        td_append_printable(
            why,
            (td_text){e->patch.name.data, e->patch.name.length < 200 ? e->patch.name.length : 200});
        if (outcome == TD_WIDENS_INPUT || outcome == TD_WRONG_SHAPE) {
            append_size(why, "", &e->patch);
            append_size(why, " against", &e->weight);
        }
        td_buffer_puts(why, fit->counts[outcome] > 1 ? ", and so on" : "");
    }
}

/* Why the counts give no verdict; NULL if they give one. */
static const char *find_doubt(const td_fit *fit, const td_kind *delta, const td_kind *base)
{
    const size_t *counts = fit->counts;
    if (counts[TD_WRONG_SHAPE])
        return NULL;
    if (!td_fit_targets(fit))
        return "nothing is left to decide by";
    if (counts[TD_ABSENT] == td_fit_targets(fit)) {
        if (is_unknown(delta) && is_unknown(base))
            return "neither family is known, so the two may only spell their names differently";
        if (same_family(delta, base) && strcmp(base->family, "llm") != 0)
            return "the family is the same, so the two may only spell their names differently";
    }
    if (counts[TD_ABSENT])
        return NULL;
    if (!counts[TD_MATCHED])
        return "no shape could be confirmed";
    if (delta->family && base->family && !delta->is_declared && !same_family(delta, base))
        return "but the families differ, so it may load and still do harm";
    return NULL;
}

/* PEFT keeps a whole module under its own name and then "base_layer" or "modules_to_save.NAME". */
static td_text without_peft_wrapper(td_text name)
{
    static const char *const wrappers[] = {".base_layer", ".modules_to_save", ".original_module",
                                           ".token_adapter"};
    for (size_t i = 0; i < TD_COUNT(wrappers); i++) {
        const char *at = memmem(name.data, name.length, wrappers[i], strlen(wrappers[i]));
        if (at && !memmem(at, name.length - (size_t)(at - name.data), "_delta", strlen("_delta")))
            name.length = (size_t)(at - name.data);
    }
    return name;
}

static bool is_token_table(const td_tensor *tensor)
{
    return tensor->ndim == 2 &&
           td_matches_any(tensor->name, "*embed_tokens.* *lm_head.* *shared.weight *wte.* "
                                        "*word_embeddings.* *tok_embeddings.* *.embeddings.weight "
                                        "*embed_in.* *embed_out.* token_embd.*");
}

/* A base stores one of the tables that it ties together, under whichever name. */
static td_outcome compare_with_token_tables(example *e, const td_model *base)
{
    td_outcome outcome = TD_ABSENT;
    for (const td_tensor *t = base->tensors; t < base->tensors + base->tensor_count; t++) {
        if (t->ndim != 2 || t->shape[1] != e->patch.in || !is_token_table(t))
            continue;
        if (t->shape[0] == e->patch.out)
            return TD_MATCHED;
        e->weight = (td_module){.out = t->shape[0], .in = t->shape[1]};
        outcome = TD_WRONG_SHAPE;
    }
    return outcome;
}

static td_status attach_all(td_fit *fit, td_sites *sites, const td_model *delta,
                            const td_model *base, td_error *err)
{
    enum { MAX_TOKEN_TABLES = 64 }; /* each costs a pass over the base */
    size_t tables = 0;
    example examples[TD_OUTCOME_COUNT] = {0}, e = {0};
    for (size_t first = 0; first < delta->tensor_count; first += e.patch.tensors) {
        td_module_read(&e.patch, delta->tensors + first, delta->tensors + delta->tensor_count);
        if (!e.patch.form)
            e.patch.name = without_peft_wrapper(e.patch.name);
        td_attachment found;
        TD_TRY(td_attach(&found, sites, &e.patch, err));
        td_outcome outcome = found.outcome;
        e.weight = found.weight;
        const td_tensor *last = &delta->tensors[first + e.patch.tensors - 1];
        if (!e.patch.form && outcome == TD_ABSENT && !strstr(last->name, "_delta") &&
            is_token_table(last) && tables++ < MAX_TOKEN_TABLES)
            outcome = compare_with_token_tables(&e, base);
        /* A whole tensor replaces the base's or is a new head, so only a wrong shape counts. */
        if (!e.patch.form && outcome != TD_WRONG_SHAPE)
            continue;
        if (!fit->counts[outcome]++)
            examples[outcome] = e;
    }
    fit->has_counts = true;
    explain_counts(fit, examples);
    return TD_OK;
}

const char *td_fit_spelling(const td_model *delta, const char *family, const td_tensor *tensors,
                            size_t count)
{
    if (family || delta->kind.family)
        return family ? family : delta->kind.family;
    /* Flux's relatives of other sizes have no family, but its names mean the same in them. */
    for (size_t i = 0; i < count; i++) {
        td_text name = td_strip_wrappers(td_tensor_name(&tensors[i]));
        if (td_starts_with(name.data, "double_blocks.0.img_attn.qkv.") ||
            td_starts_with(name.data, "single_transformer_blocks.0.proj_mlp."))
            return "flux";
    }
    return NULL;
}

td_status td_fit_base(td_fit *fit, const td_model *delta, const td_model *base, td_error *err)
{
    *fit = (td_fit){0};
    if (!can_compare(fit, &delta->kind, &base->kind))
        return td_buffer_check(&fit->why, err);

    td_sites sites = {
        .family = td_fit_spelling(delta, base->kind.family, base->tensors, base->tensor_count),
        .may_be_reshaped = strcmp(base->format, "gguf") == 0};
    td_status status = td_sites_index(&sites, base->tensors, base->tensor_count, err);
    if (status == TD_OK)
        status = attach_all(fit, &sites, delta, base, err);
    td_sites_free(&sites);
    TD_TRY(status);

    const char *doubt = find_doubt(fit, &delta->kind, &base->kind);
    if (doubt)
        td_buffer_printf(&fit->why, "; %s", doubt);
    else if (fit->counts[TD_WRONG_SHAPE] || fit->counts[TD_ABSENT])
        fit->verdict = TD_DOES_NOT_FIT;
    else
        fit->verdict = TD_FITS;
    td_buffer_printf(&fit->why, " (%s on %s)", delta->kind.name, base->kind.name);
    return td_buffer_check(&fit->why, err);
}
