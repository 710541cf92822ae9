#include "core/fit/attach.h"

#include "core/base/util.h"

/* A real key has at most four sites: q, k, v and the MLP of a fused projection. */
enum { MAX_SITES_OF_A_KEY = 8 };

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

static site site_of(td_sites *sites, const td_module *module)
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

td_status td_sites_init(td_sites *sites, const td_model *base, const char *family, td_error *err)
{
    *sites = (td_sites){.family = family, .may_be_reshaped = strcmp(base->format, "gguf") == 0};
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

void td_sites_free(td_sites *sites)
{
    td_buffer_free(&sites->sites);
    td_buffer_free(&sites->key);
    td_arena_free(&sites->arena);
}

/* Returns how many sites have the key, from *first on. */
static size_t find_sites(const site **first, const td_sites *sites, const site *wanted)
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

static td_outcome try_site(const td_sites *sites, const site *patch, const site *at)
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
    /* Converters to GGUF refold a matrix whose rows are not whole blocks. */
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
static bool is_left_out(const td_sites *sites, const site *wanted)
{
    uint64_t layer;
    if (wanted->component != TD_MAIN_MODEL && !sites->has_component[wanted->component])
        return true;
    return find_clip_layer(&layer, wanted) && layer == sites->clip_layers[wanted->component];
}

td_outcome td_attach(td_module *found, td_sites *sites, const td_module *patch)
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
