#include "core/fit/sites.h"

#include <inttypes.h>

#include "core/base/util.h"

/* A real key has at most four sites: q, k, v and the MLP of a fused projection. */
enum { MAX_SITES_OF_A_KEY = 8 };

/* ---- The index ---- */

static int key_order(const td_site *a, const td_site *b)
{
    if (a->component != b->component)
        return a->component < b->component ? -1 : 1;
    return td_text_compare(a->key, b->key);
}

static int site_order(const void *left, const void *right)
{
    const td_site *a = left, *b = right;
    int order = key_order(a, b);
    return order ? order : (int)a->spelling.place - (int)b->spelling.place;
}

static td_site site_of(td_sites *sites, const td_module *module)
{
    td_site made = {.component = td_flatten(&sites->key, module->name), .module = *module};
    made.spelling = td_translate(&sites->key, made.component, sites->family);
    made.key = td_text_in(&sites->key);
    return made;
}

/* False for anything but a layer of CLIP. */
static bool find_clip_layer(uint64_t *layer, const td_site *at)
{
    td_text word, rest = at->key;
    return (at->component == TD_CLIP || at->component == TD_SECOND_CLIP) &&
           td_text_next(&word, &rest, '_') && td_text_is(word, "resblocks") &&
           td_text_next(&word, &rest, '_') && td_parse_u64(layer, word);
}

static td_text last_word(td_text name)
{
    const char *dot = memrchr(name.data, '.', name.length);
    return dot ? (td_text){dot, (size_t)(name.data + name.length - dot)} : name;
}

td_status td_sites_index(td_sites *sites, const td_tensor *tensors, size_t count, td_error *err)
{
    td_module module;
    for (size_t first = 0; first < count; first += module.tensors) {
        td_module_read(&module, tensors + first, tensors + count);
        if (module.form)
            continue;
        td_site made = site_of(sites, &module);
        uint64_t layer, *layers = &sites->clip_layers[made.component];
        if (find_clip_layer(&layer, &made))
            *layers = td_max(*layers, layer + 1);
        made.key.data = td_arena_text(&sites->arena, made.key.data, made.key.length);
        sites->has_component[made.component] = true;
        /* It holds q, k and v, so it has more outputs than inputs. */
        sites->has_conv1d |=
            td_text_is(last_word(module.name), ".c_attn") && module.out < module.in;
        td_buffer_append(&sites->sites, &made, sizeof made);
    }
    if (sites->arena.failed || sites->sites.failed || sites->key.failed)
        return td_fail_memory(err);
    td_buffer_sort(&sites->sites, sizeof(td_site), site_order);
    return TD_OK;
}

void td_sites_free(td_sites *sites)
{
    td_buffer_free(&sites->sites);
    td_buffer_free(&sites->key);
    td_buffer_free(&sites->overlaps);
    td_arena_free(&sites->arena);
}

/* Returns how many sites have the key, from *first on. */
static size_t find_sites(const td_site **first, const td_sites *sites, const td_site *wanted)
{
    const td_site *all = TD_ITEMS(&sites->sites, td_site);
    size_t total = TD_ITEM_COUNT(&sites->sites, td_site), low = 0, high = total, count = 0;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (key_order(&all[middle], wanted) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    while (count < td_min(total - low, MAX_SITES_OF_A_KEY) &&
           key_order(&all[low + count], wanted) == 0)
        count++;
    *first = count ? all + low : NULL;
    return count;
}

/* ---- Shapes ---- */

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
    static const char *const words[] = {".c_attn", ".q_attn", ".c_proj", ".c_fc", NULL};
    return td_text_is_listed(last_word(name), words);
}

static bool is_first_layer(td_text key)
{
    return td_text_is(key, "img_in") || td_text_is(key, "patch_embedding") ||
           td_text_is(key, "input_blocks_0_0");
}

static td_outcome try_site(const td_sites *sites, const td_site *patch, const td_site *at)
{
    enum { SUPERBLOCK = 256 };
    td_share share = at->spelling.share == TD_ALL_ROWS ? patch->spelling.share : TD_ALL_ROWS;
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

/* ---- Attaching ---- */

static void add_overlap(td_sites *sites, td_overlap overlap)
{
    td_buffer_append(&sites->overlaps, &overlap, sizeof overlap);
}

/* For a delta that has fused what the base keeps as separate projections. */
static void attach_fused(td_attachment *found, td_sites *sites, const td_site *patch,
                         const td_site *parts, size_t count)
{
    td_site whole = {parts->key, .module = parts->module};
    td_module *sum = &whole.module;
    sum->bias_length = 0;
    for (size_t i = 0; i < count; i++) {
        const td_module *part = &parts[i].module;
        add_overlap(sites, (td_overlap){&parts[i], part->out, .delta_row = i ? sum->out : 0});
        if (parts[i].spelling.place != i || !part->out)
            found->doubt = "the base's projections are not plainly the parts of this fused one";
        if (i && (!sum->out || !part->out || !td_add_size(&sum->out, sum->out, part->out)))
            sum->out = 0;
        if (i && (!sum->elements || !part->elements ||
                  !td_add_size(&sum->elements, sum->elements, part->elements)))
            sum->elements = 0;
    }
    found->outcome = try_site(sites, patch, &whole);
    found->weight = *sum;
}

/* For a delta that has separate projections where the base has fused them. In Flux's single blocks,
 * q, k and v are each as tall as the matrix is wide, and the MLP takes the rest. */
static void find_rows(td_overlap *overlap, td_attachment *found, const td_site *patch)
{
    const td_module *whole = &overlap->site->module;
    td_place place = patch->spelling.place;
    uint64_t each = patch->spelling.share == TD_THIRD_OF_ROWS ? whole->out / 3 : whole->in;
    overlap->rows = patch->module.out;
    overlap->site_row = place * each;
    bool has_all_three = place == TD_PLACE_Q && overlap->rows == 3 * each; /* XLabs */
    bool fits = place == TD_PLACE_MLP ? overlap->site_row + overlap->rows == whole->out
                                      : overlap->rows == each || has_all_three;
    if (place == TD_PLACE_UNKNOWN || !fits || overlap->site_row + overlap->rows > whole->out)
        found->doubt = "it is not known which rows of the base's fused projection it has";
}

/* PEFT's names are the base's own, after a prefix. */
static bool has_same_name(const td_site *patch, const td_site *at)
{
    td_text name = patch->module.name, prefix = td_text_of("base_model.model.");
    if (td_text_starts_with(name, prefix))
        name = (td_text){name.data + prefix.length, name.length - prefix.length};
    return td_text_compare(name, at->module.name) == 0;
}

static void attach_best(td_attachment *found, td_sites *sites, const td_site *patch,
                        const td_site *candidates, size_t count)
{
    const td_site *best = NULL;
    bool is_split = patch->spelling.share != TD_ALL_ROWS, has_rival = false;
    for (const td_site *at = candidates; at < candidates + count; at++) {
        if (is_split && at->spelling.share != TD_ALL_ROWS &&
            at->spelling.place != patch->spelling.place)
            continue;
        td_outcome outcome = try_site(sites, patch, at);
        has_rival |= best && td_text_compare(at->module.name, best->module.name) != 0;
        if (outcome < found->outcome || (outcome == found->outcome && has_same_name(patch, at))) {
            found->outcome = outcome;
            best = at;
        }
    }
    if (!best)
        return;
    if (has_rival && !has_same_name(patch, best))
        found->doubt = "its name fits several of the base's modules";
    found->weight = best->module;
    found->is_transposed = sites->has_conv1d && may_be_transposed(best->module.name);
    td_overlap overlap = {.site = best};
    if (is_split && best->spelling.share == TD_ALL_ROWS)
        find_rows(&overlap, found, patch);
    add_overlap(sites, overlap);
}

/* ---- Experts ----
 *
 * PEFT names the module that holds the experts, and not the parameter, which only the shape tells.
 * The base has that parameter as one stack, or as one or two matrices for each expert. */

static const struct expert_parameter {
    const char *name, *parts[2][2]; /* as most models call them, and as Mixtral does */
} expert_parameters[] = {
    {"gate_up_proj", {{"gate_proj", "up_proj"}, {"w1", "w3"}}},
    {"down_proj", {{"down_proj"}, {"w2"}}},
    {"gate_proj", {{NULL}}},
    {"up_proj", {{NULL}}},
};

/* The site whose key is the first `length` letters of sites->key, and then this word. */
static const td_site *find_below(td_sites *sites, size_t length, const char *word,
                                 const uint64_t *expert)
{
    /* A real delta looks for each site a few times. One that spells a module in thousands of ways
     * must not walk through all of its experts for each. */
    if (sites->expert_searches++ / 64 > TD_ITEM_COUNT(&sites->sites, td_site))
        return NULL;
    const td_site *site;
    td_buffer_truncate(&sites->key, length);
    if (expert)
        td_buffer_printf(&sites->key, "_%" PRIu64, *expert);
    td_buffer_printf(&sites->key, "_%s", word);
    find_sites(&site, sites, &(td_site){.key = td_text_in(&sites->key)});
    return site;
}

static void try_stack(td_attachment *trial, td_sites *sites, const td_module *patch,
                      const td_site *site)
{
    const td_tensor *stack = site ? site->module.weight : NULL;
    if (!stack || stack->ndim != 3)
        return;
    bool is_plain = stack->shape[1] == patch->out && stack->shape[2] == patch->in;
    bool is_transposed = stack->shape[1] == patch->in && stack->shape[2] == patch->out;
    *trial = (td_attachment){is_plain || is_transposed ? TD_MATCHED : TD_WRONG_SHAPE,
                             {.out = stack->shape[1], .in = stack->shape[2]},
                             .is_transposed = is_transposed,
                             .experts = stack->shape[0]};
    if (is_plain && is_transposed)
        trial->doubt = "the experts' matrices are square, so their orientation cannot be told";
    add_overlap(sites, (td_overlap){.site = site});
}

static void try_each_expert(td_attachment *trial, td_sites *sites, const td_module *patch,
                            size_t length, const char *const parts[2])
{
    size_t count = parts[1] ? 2 : 1;
    td_module share = {.out = patch->out / count, .in = patch->in};
    for (uint64_t e = 0; find_below(sites, length, parts[0], &e); trial->experts = ++e) {
        for (size_t i = 0; i < count; i++) {
            const td_site *site = find_below(sites, length, parts[i], &e);
            td_outcome outcome = site && patch->out % count == 0
                                     ? compare(&share, TD_ALL_ROWS, site->module)
                                     : TD_WRONG_SHAPE;
            if ((!e && !i) || outcome > trial->outcome)
                trial->outcome = outcome;
            if (trial->outcome == TD_WRONG_SHAPE) {
                trial->weight = site ? site->module : (td_module){0};
                return;
            }
            add_overlap(sites, (td_overlap){site, share.out, 0, i * share.out, e});
        }
    }
}

static void try_parameter(td_attachment *trial, td_sites *sites, const td_module *patch,
                          size_t length, const struct expert_parameter *parameter)
{
    *trial = (td_attachment){.outcome = TD_ABSENT};
    td_buffer_truncate(&sites->overlaps, 0);
    try_stack(trial, sites, patch, find_below(sites, length, parameter->name, NULL));
    for (size_t i = 0; i < 2 && parameter->parts[i][0] && trial->outcome == TD_ABSENT; i++)
        try_each_expert(trial, sites, patch, length, parameter->parts[i]);
    if (trial->outcome < TD_WRONG_SHAPE && (!trial->experts || patch->rank % trial->experts))
        trial->outcome = TD_WRONG_SHAPE;
    trial->parameter = parameter->name;
}

static void attach_experts(td_attachment *found, td_sites *sites, const td_module *patch)
{
    size_t length = sites->key.length, best = 0, fitting = 0;
    for (size_t i = 0; i < TD_COUNT(expert_parameters); i++) {
        td_attachment trial;
        try_parameter(&trial, sites, patch, length, &expert_parameters[i]);
        fitting += trial.outcome < TD_WRONG_SHAPE;
        if (trial.outcome < found->outcome) {
            found->outcome = trial.outcome;
            best = i;
        }
    }
    try_parameter(found, sites, patch, length, &expert_parameters[best]);
    if (fitting > 1)
        found->doubt = "its shape fits several of the experts' parameters";
}

/* Besides whole text encoders, a base may leave out CLIP's last layer, which SD2 and SDXL skip. */
static bool is_left_out(const td_sites *sites, const td_site *wanted)
{
    uint64_t layer;
    if (wanted->component != TD_MAIN_MODEL && !sites->has_component[wanted->component])
        return true;
    return find_clip_layer(&layer, wanted) && layer == sites->clip_layers[wanted->component];
}

td_status td_attach(td_attachment *found, td_sites *sites, const td_module *patch, td_error *err)
{
    td_site wanted = site_of(sites, patch);
    *found = (td_attachment){is_left_out(sites, &wanted) ? TD_SKIPPED : TD_ABSENT,
                             .spelling = wanted.spelling};
    td_buffer_truncate(&sites->overlaps, 0);
    if (found->outcome == TD_SKIPPED)
        return td_buffer_check(&sites->key, err);

    const td_site *candidates;
    size_t count = find_sites(&candidates, sites, &wanted);
    if (!count && td_text_is(wanted.key, "output")) {
        wanted.key = td_text_of("token_embd");
        count = find_sites(&candidates, sites, &wanted);
        found->doubt = "the base has no head, and none is known to be tied to its token table";
    }
    if (count && wanted.spelling.share == TD_ALL_ROWS && candidates->spelling.share != TD_ALL_ROWS)
        attach_fused(found, sites, &wanted, candidates, count);
    else if (count)
        attach_best(found, sites, &wanted, candidates, count);
    else if (patch->rank && td_ends_with(td_buffer_text(&sites->key), "experts"))
        attach_experts(found, sites, patch);
    found->overlaps = TD_ITEMS(&sites->overlaps, td_overlap);
    found->overlap_count = TD_ITEM_COUNT(&sites->overlaps, td_overlap);
    TD_TRY(td_buffer_check(&sites->key, err));
    return td_buffer_check(&sites->overlaps, err);
}
