#include "core/arch/kind.h"

#include <ctype.h>
#include <fnmatch.h>
#include <inttypes.h>

#include "core/arch/matches.h"
#include "core/base/util.h"

static const char unknown[] = "unknown", delta_prefix[] = "lora:",
                  controlnet_prefix[] = "controlnet:", checkpoint_suffix[] = "-checkpoint";

/* ---- The family that a trainer declared in modelspec.architecture ---- */

enum { MAX_VALUE_BYTES = 120 };

/* Searched for in the value's letters and digits, in lower case. The first match decides. */
// clang-format off
static const struct {
    const char *word, *family;
} declarations[] = {
    {"animatediff", NULL}, {"animagine", NULL}, {"flux3", NULL}, {"hunyuanvideo15", NULL},
    {"chroma", "chroma"}, {"flux2", "flux2"}, {"flux", "flux"}, {"qwen", "qwen-image"},
    {"wan", "wan"}, {"anima", "dit-adaln"}, {"cosmospredict2", "dit-adaln"},
    {"xlv1refiner", "sdxl-refiner"}, {"sdxlrefiner", "sdxl-refiner"},
    {"sdxl", "sdxl"}, {"stablediffusionxl", "sdxl"},
    {"stablediffusionv1", "sd1"}, {"stablediffusionv2", "sd2"},
    {"stablediffusionv3", "sd3"}, {"stablediffusion3", "sd3"},
    {"hunyuanvideo", "hunyuan-video"}, {"zimage", "z-image"}, {"ltx", "ltx"}, {"krea2", "krea2"},
    {"minimaxh3", "minimax-h3"}, {"ernieimage", "ernie-image"},
};
// clang-format on

static const char *family_named_by(const char *value)
{
    char letters[MAX_VALUE_BYTES + 1];
    size_t length = 0;
    for (; *value && length < MAX_VALUE_BYTES; value++)
        if (isalnum((unsigned char)*value))
            letters[length++] = (char)tolower((unsigned char)*value);
    letters[length] = '\0';
    for (size_t i = 0; i < TD_COUNT(declarations); i++)
        if (strstr(letters, declarations[i].word))
            return declarations[i].family;
    return NULL;
}

/* NULL if it names none that we know. Appends to `why` what was declared. */
static const char *declared_family(const char *declared, td_buffer *why)
{
    const char *family = family_named_by(declared);
    td_buffer_printf(why, "; %s modelspec.architecture%s \"%.*s\"",
                     family ? "going by the metadata, whose" : "nor does its", family ? " is" : ",",
                     MAX_VALUE_BYTES, declared);
    return family;
}

/* ---- The kind that the tensors show ---- */

/* A delta may bring a few whole matrices, such as a head, and a whole model may keep an adapter. */
static bool is_delta(const td_rule_matches *matches)
{
    enum { FEW_MATRICES = 16 };
    return matches->deltas && matches->matrices <= td_max(matches->deltas, FEW_MATRICES);
}

static bool applies(td_role role, bool to_delta)
{
    if (role == TD_CONTROLNET || role == TD_LANGUAGE || role == TD_COMPONENT)
        return !to_delta;
    return role != TD_DELTA_ONLY || to_delta;
}

/* td_rule_count when none holds. */
static size_t find_rule(const td_rule_matches *matches, size_t from, bool to_delta)
{
    while (from < td_rule_count &&
           !(applies(td_rules[from].role, to_delta) && td_rule_holds(matches, from)))
        from++;
    return from;
}

static void append_markers(td_buffer *why, const td_rule_matches *matches, size_t rule)
{
    const char *separator = "; has ";
    for (size_t i = 0; i < TD_MAX_CLUES && td_rules[rule].clues[i].pattern; i++) {
        const td_clue *clue = &td_rules[rule].clues[i];
        const td_clue_match *seen = &matches->clues[rule][i];
        td_module module;
        if ((clue->test == TD_MOSTLY && i > 0) || !td_clue_example(&module, matches, rule, i))
            continue;
        td_buffer_puts(why, separator);
        separator = ", ";
        td_text name = td_strip_wrappers(module.name);
        td_append_printable(why, (td_text){name.data, td_min(name.length, 120)});
        td_append_matrix(why, module.out, module.in);
        if (clue->from_block)
            td_buffer_printf(why, " (blocks run to %" PRIu32 ")", seen->last_block);
    }
}

/* A packed token table does not show the width, so it is read from the last norm. */
static uint64_t find_width(const td_rule_matches *matches, size_t rule, const td_module *tokens)
{
    td_module norm;
    if (tokens->in)
        return tokens->in;
    return td_clue_example(&norm, matches, rule, 2) ? norm.length : 0;
}

static void measure_language_model(td_kind *kind, td_buffer *why, const td_rule_matches *matches,
                                   size_t rule)
{
    td_module tokens = {0};
    td_clue_example(&tokens, matches, rule, 0);
    kind->layers = matches->clues[rule][1].last_block + UINT64_C(1);
    kind->width = find_width(matches, rule, &tokens);
    kind->vocabulary = tokens.out;
    td_buffer_printf(why, "; %" PRIu64 " layer%s", kind->layers, td_plural(kind->layers));
    if (kind->width)
        td_buffer_printf(why, ", width %" PRIu64, kind->width);
    if (kind->vocabulary)
        td_buffer_printf(why, ", vocabulary %" PRIu64, kind->vocabulary);
}

static const char *name_family(const td_kind *kind, bool is_controlnet, td_arena *arena)
{
    const char *family = kind->family ? kind->family : unknown;
    if (kind->is_delta || is_controlnet)
        return td_arena_printf(arena, "%s%s", is_controlnet ? controlnet_prefix : delta_prefix,
                               family);
    /* These spellings are those of the safetensors-arch package. */
    if (!kind->family || strcmp(family, "dit-adaln") == 0 || strcmp(family, "llm") == 0)
        return family;
    return td_arena_printf(arena, "%s%s", family, checkpoint_suffix);
}

static void decide_kind(td_kind *kind, td_buffer *why, const td_rule_matches *matches,
                        const char *declared, td_arena *arena)
{
    kind->is_delta = is_delta(matches);
    td_buffer_printf(why, "%zu tensor%s", matches->tensor_count, td_plural(matches->tensor_count));
    if (kind->is_delta)
        td_buffer_printf(why, " in %s form, for %zu module%s", matches->delta_form, matches->deltas,
                         td_plural(matches->deltas));

    size_t at = find_rule(matches, 0, kind->is_delta);
    bool is_controlnet = at < td_rule_count && td_rules[at].role == TD_CONTROLNET;
    if (is_controlnet) {
        append_markers(why, matches, at);
        at = find_rule(matches, at + 1, false);
        if (at < td_rule_count && td_rules[at].role != TD_DENOISER)
            at = td_rule_count;
    }

    const td_rule *rule = at < td_rule_count && td_rules[at].name ? &td_rules[at] : NULL;
    if (rule)
        append_markers(why, matches, at);
    if (!rule) {
        td_buffer_puts(why, "; the names and shapes settle on no known family");
        kind->family = kind->is_delta && declared ? declared_family(declared, why) : NULL;
        kind->is_declared = kind->family;
    } else if (rule->role == TD_LOOKALIKE) {
        td_buffer_printf(why, ", as in %s, which is of no known family", rule->name);
    } else if (rule->role == TD_WHOLE_KIND || rule->role == TD_COMPONENT) {
        *kind = (td_kind){.name = rule->name};
        return;
    } else {
        kind->family = rule->name;
    }
    if (rule && rule->role == TD_LANGUAGE)
        measure_language_model(kind, why, matches, at);
    kind->name = name_family(kind, is_controlnet, arena);
}

void td_classify(td_kind *kind, const td_tensor *tensors, size_t count, const char *declared,
                 td_arena *arena)
{
    td_rule_matches matches;
    td_buffer why = {0};
    *kind = (td_kind){0};
    td_match_rules(&matches, tensors, count);
    decide_kind(kind, &why, &matches, declared, arena);
    kind->why = td_arena_text(arena, why.data, why.length);
    arena->failed |= why.failed;
    td_buffer_free(&why);
}

const char *td_kind_source(const td_kind *kind)
{
    if (!kind->name || strcmp(kind->name, unknown) == 0)
        return NULL;
    return kind->is_declared ? "metadata" : "tensors";
}

bool td_kind_matches(const td_kind *kind, const char *glob)
{
    return kind->name && fnmatch(glob, kind->name, 0) == 0;
}

static bool names_family(const td_rule *rule)
{
    return rule->role == TD_DENOISER || rule->role == TD_DELTA_ONLY || rule->role == TD_LANGUAGE;
}

/* The first rule for this family or kind, or NULL. */
static const td_rule *find_name(td_text name)
{
    for (const td_rule *rule = td_rules; rule < td_rules + td_rule_count; rule++)
        if (rule->name && rule->role != TD_LOOKALIKE && td_text_is(name, rule->name))
            return rule;
    return NULL;
}

static td_status fail_no_family(const char *text, td_error *err)
{
    td_buffer families = {0};
    for (const td_rule *rule = td_rules; rule < td_rules + td_rule_count; rule++)
        if (names_family(rule) && find_name(td_text_of(rule->name)) == rule)
            td_buffer_printf(&families, "%s%s", families.length ? ", " : "", rule->name);
    td_status status = td_fail(err, TD_INVALID_PARAMETER, "'%.100s' is no family; give one of %s",
                               text, td_buffer_text(&families));
    td_buffer_free(&families);
    return status;
}

td_status td_kind_parse(td_kind *kind, const char *text, td_error *err)
{
    *kind = (td_kind){.name = text, .is_delta = td_starts_with(text, delta_prefix)};
    td_text word = td_text_of(text);
    if (kind->is_delta || td_starts_with(text, controlnet_prefix))
        word = td_text_of(strchr(text, ':') + 1);
    else if (td_ends_with(text, checkpoint_suffix))
        word.length -= strlen(checkpoint_suffix);

    const td_rule *rule = find_name(word);
    if (rule && names_family(rule))
        kind->family = rule->name;
    return rule || td_text_is(word, unknown) ? TD_OK : fail_no_family(text, err);
}
