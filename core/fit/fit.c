#include "core/fit/fit.h"

#include <inttypes.h>

#include "core/arch/module.h"
#include "core/arch/spelling.h"
#include "core/base/util.h"

/* ---- Sites: the base's modules by key, among which a delta's module finds what it patches ---- */

/* A real key has at most four sites: q, k, v and the MLP of a fused projection. */
enum { MAX_SITES_OF_A_KEY = 8 };

typedef struct site_index {
    const char *family; /* whose spellings are translated; or NULL */
    bool has_component[TD_COMPONENT_COUNT];
    uint64_t clip_layers[TD_COMPONENT_COUNT];
    bool may_be_reshaped;
    td_buffer sites, key;
    td_arena arena;
} site_index;

typedef struct site {
    td_text key; /* translated */
    td_component component;
    td_share share;
    td_module module;
} site;

static int site_order(const void *left, const void *right)
{
    const site *a = left, *b = right;
    if (a->component != b->component)
        return a->component < b->component ? -1 : 1;
    return td_text_compare(a->key, b->key);
}

static site site_of(site_index *sites, const td_module *module)
{
    site made = {.component = td_flatten(&sites->key, module->name), .module = *module};
    made.share = td_translate(&sites->key, made.component, sites->family);
    made.key = td_text_in(&sites->key);
    return made;
}

/* False for anything but a layer of CLIP. */
static bool find_clip_layer(uint64_t *layer, const site *at)
{
    td_text word, rest = at->key;
    return (at->component == TD_CLIP || at->component == TD_SECOND_CLIP) &&
           td_text_next(&word, &rest, '_') && td_text_is(word, "resblocks") &&
           td_text_next(&word, &rest, '_') && td_parse_u64(layer, word);
}

/* The sites must be freed even if this fails. */
static td_status index_sites(site_index *sites, const td_model *base, const char *family,
                             td_error *err)
{
    *sites = (site_index){.family = family, .may_be_reshaped = strcmp(base->format, "gguf") == 0};
    td_module module;
    for (size_t first = 0; first < base->tensor_count; first += module.tensors) {
        td_module_read(&module, base->tensors + first, base->tensors + base->tensor_count);
        if (module.form)
            continue;
        site made = site_of(sites, &module);
        uint64_t layer, *layers = &sites->clip_layers[made.component];
        if (find_clip_layer(&layer, &made))
            *layers = td_max(*layers, layer + 1);
        made.key.data = td_arena_text(&sites->arena, made.key.data, made.key.length);
        sites->has_component[made.component] = true;
        td_buffer_append(&sites->sites, &made, sizeof made);
    }
    if (sites->arena.failed || sites->sites.failed || sites->key.failed)
        return td_fail_memory(err);
    td_buffer_sort(&sites->sites, sizeof(site), site_order);
    return TD_OK;
}

static void free_sites(site_index *sites)
{
    td_buffer_free(&sites->sites);
    td_buffer_free(&sites->key);
    td_arena_free(&sites->arena);
}

/* Returns how many sites have the key, from *first on. */
static size_t find_sites(const site **first, const site_index *sites, const site *wanted)
{
    const site *all = TD_ITEMS(&sites->sites, site);
    size_t total = TD_ITEM_COUNT(&sites->sites, site), low = 0, high = total, count = 0;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (site_order(&all[middle], wanted) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    while (count < td_min(total - low, MAX_SITES_OF_A_KEY) &&
           site_order(&all[low + count], wanted) == 0)
        count++;
    *first = count ? all + low : NULL;
    return count;
}

static bool rows_fit(uint64_t rows, td_share share, uint64_t all_rows)
{
    if (share == TD_THIRD_OF_ROWS)
        return all_rows % 3 == 0 && all_rows / 3 == rows;
    return share == TD_SOME_ROWS ? rows < all_rows : rows == all_rows;
}

/* `share` is how much of the weight the patch should cover. */
static td_outcome compare(const td_module *patch, td_share share, td_module weight)
{
    if (share == TD_ALL_ROWS && patch->bias_length && weight.bias_length &&
        patch->bias_length != weight.bias_length)
        return TD_WRONG_SHAPE;
    if (patch->length && weight.length)
        return patch->length == weight.length ? TD_MATCHED : TD_WRONG_SHAPE;
    if (weight.elements && patch->in) {
        if (weight.elements % patch->in)
            return TD_WRONG_SHAPE;
        weight.out = weight.elements / patch->in;
    }
    bool has_out = patch->out && weight.out, has_in = patch->in && weight.in;
    if ((has_out && !rows_fit(patch->out, share, weight.out)) || (has_in && patch->in != weight.in))
        return TD_WRONG_SHAPE;
    return has_out || has_in ? TD_MATCHED : TD_MATCHED_BY_NAME;
}

/* GPT-2 stores these as [in, out]. Its successors kept the names, but not the order. */
static bool may_be_transposed(td_text name)
{
    const char *dot = memrchr(name.data, '.', name.length);
    td_text last = dot ? (td_text){dot, (size_t)(name.data + name.length - dot)} : name;
    return td_text_is(last, ".c_attn") || td_text_is(last, ".c_proj") || td_text_is(last, ".c_fc");
}

static bool is_first_layer(td_text key)
{
    return td_text_is(key, "img_in") || td_text_is(key, "patch_embedding") ||
           td_text_is(key, "input_blocks_0_0");
}

static td_outcome try_site(const site_index *sites, const site *patch, const site *at)
{
    enum { SUPERBLOCK = 256 };
    td_share share = at->share == TD_ALL_ROWS ? patch->share : TD_ALL_ROWS;
    td_module weight = at->module;
    td_outcome outcome = compare(&patch->module, share, weight);
    if (outcome != TD_WRONG_SHAPE)
        return outcome;
    if (may_be_transposed(weight.name))
        return compare(
            &patch->module, share,
            (td_module){.out = weight.in, .in = weight.out, .bias_length = weight.bias_length});
    /* Converters to GGUF reshape a matrix whose rows are not whole blocks. */
    if (sites->may_be_reshaped && weight.in == SUPERBLOCK && patch->module.in % SUPERBLOCK &&
        td_mul_size(&weight.elements, weight.out, weight.in))
        return compare(&patch->module, share, (td_module){.elements = weight.elements});
    if (is_first_layer(at->key) && patch->module.out == weight.out && patch->module.in > weight.in)
        return TD_WIDENS_INPUT;
    return TD_WRONG_SHAPE;
}

/* The one matrix that a base's separate projections make, for a delta that has them fused. */
static site fuse(const site *parts, size_t count)
{
    site whole = parts[0];
    whole.share = TD_ALL_ROWS;
    whole.module.bias_length = 0;
    for (size_t i = 1; i < count; i++) {
        td_module *sum = &whole.module;
        const td_module *part = &parts[i].module;
        if (!sum->out || !part->out || !td_add_size(&sum->out, sum->out, part->out))
            sum->out = 0;
        if (!sum->elements || !part->elements ||
            !td_add_size(&sum->elements, sum->elements, part->elements))
            sum->elements = 0;
    }
    return whole;
}

/* Besides whole text encoders, a base may leave out CLIP's last layer, which SD2 and SDXL skip. */
static bool is_left_out(const site_index *sites, const site *wanted)
{
    uint64_t layer;
    if (wanted->component != TD_MAIN_MODEL && !sites->has_component[wanted->component])
        return true;
    return find_clip_layer(&layer, wanted) && layer == sites->clip_layers[wanted->component];
}

/* With TD_WRONG_SHAPE and TD_WIDENS_INPUT, *found is what the base has. Running out of memory marks
 * sites->key as failed. */
static td_outcome attach(td_module *found, site_index *sites, const td_module *patch)
{
    site wanted = site_of(sites, patch), fused;
    if (is_left_out(sites, &wanted))
        return TD_SKIPPED;

    const site *candidates;
    size_t count = find_sites(&candidates, sites, &wanted);
    if (!count && td_text_is(wanted.key, "output")) { /* the head may be tied to the token table */
        wanted.key = td_text_of("token_embd");
        count = find_sites(&candidates, sites, &wanted);
    }
    if (count && wanted.share == TD_ALL_ROWS && candidates->share != TD_ALL_ROWS) {
        fused = fuse(candidates, count);
        candidates = &fused;
        count = 1;
    }

    td_outcome best = TD_ABSENT;
    for (size_t i = 0; i < count; i++) {
        td_outcome outcome = try_site(sites, &wanted, &candidates[i]);
        if (outcome < best) {
            best = outcome;
            *found = candidates[i].module;
        }
    }
    return best;
}

/* ---- The verdict ---- */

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
    td_buffer_printf(why, "%zu of %zu modules attach", td_fit_matched(fit), td_fit_targets(fit));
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

static td_status attach_all(td_fit *fit, site_index *sites, const td_model *delta,
                            const td_model *base, td_error *err)
{
    enum { MAX_TOKEN_TABLES = 64 }; /* each costs a pass over the base */
    size_t tables = 0;
    example examples[TD_OUTCOME_COUNT] = {0}, e = {0};
    for (size_t first = 0; first < delta->tensor_count; first += e.patch.tensors) {
        td_module_read(&e.patch, delta->tensors + first, delta->tensors + delta->tensor_count);
        if (!e.patch.form)
            e.patch.name = without_peft_wrapper(e.patch.name);
        td_outcome outcome = attach(&e.weight, sites, &e.patch);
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
    return td_buffer_check(&sites->key, err);
}

td_status td_fit_base(td_fit *fit, const td_model *delta, const td_model *base, td_error *err)
{
    *fit = (td_fit){0};
    if (!can_compare(fit, &delta->kind, &base->kind))
        return td_buffer_check(&fit->why, err);

    site_index sites;
    const char *family = base->kind.family ? base->kind.family : delta->kind.family;
    td_status status = index_sites(&sites, base, family, err);
    if (status == TD_OK)
        status = attach_all(fit, &sites, delta, base, err);
    free_sites(&sites);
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
