#include "core/form/form.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "core/form/gguf.h"
#include "core/form/merge.h"
#include "core/form/unquantized.h"

td_status td_form_parse(td_form *form, const td_form_params *params, td_error *err)
{
    *form = (td_form){.as_transformers = params->names.data, .lora_count = params->lora_count};
    if (params->strip_prefix.length)
        form->prefix = params->strip_prefix;
    if (params->names.data && strcasecmp(params->names.data, "transformers") != 0)
        return td_fail(err, TD_INVALID_PARAMETER, "names: '%.*s' is unknown; give transformers",
                       TD_SHOW(params->names));
    if (params->lora_count > TD_MAX_LORAS)
        return td_fail(err, TD_INVALID_PARAMETER, "at most %d LoRAs can be merged at once",
                       TD_MAX_LORAS);
    if (params->scale_count > params->lora_count)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "there are more scales than LoRAs; each lora_scale goes with one lora, in "
                       "order");
    for (size_t i = 0; i < params->lora_count; i++) {
        const char *text = i < params->scale_count ? params->scales[i] : "1";
        char *end;
        form->loras[i].scale = strtod(text, &end);
        if (end == text || *end || !isfinite((float)form->loras[i].scale))
            return td_fail(err, TD_INVALID_PARAMETER,
                           "lora_scale: '%.200s' is not a number, such as 0.8", text);
    }
    return TD_OK;
}

/* ---- strip_prefix= ---- */

typedef struct stripping {
    const td_tensor_set *from;
    td_text prefix;
} stripping;

/* A tensor whose whole name is the prefix would have no name left. */
static size_t find_stripped(size_t *first, const stripping *s)
{
    size_t end = *first = td_set_seek(s->from, s->prefix);
    while (end < s->from->count && td_text_starts_with(td_set_at(s->from, end).name, s->prefix))
        end++;
    *first += *first < end && td_set_at(s->from, *first).name.length == s->prefix.length;
    return end - *first;
}

static td_status make_stripped(void *plan, const td_context *context, const void *what,
                               td_error *err)
{
    const stripping *s = what;
    td_tensor_set *set = plan;
    size_t first, count = find_stripped(&first, s), length = s->prefix.length;
    if (!count)
        return td_fail(err, TD_TENSOR_NOT_FOUND, "no tensor's name begins with '%.*s'%s%.*s%s",
                       TD_SHOW(s->prefix), s->from->count ? "; the first is '" : "",
                       TD_SHOW(s->from->count ? td_set_at(s->from, 0).name : td_text_of("")),
                       s->from->count ? "'" : "");
    td_buffer entries = {0};
    for (size_t i = first; i < first + count; i++) {
        td_entry entry = td_set_at(s->from, i);
        entry.name = (td_text){entry.name.data + length, entry.name.length - length};
        td_buffer_append(&entries, &entry, sizeof entry);
    }
    TD_TRY(td_set_derive(set, s->from, &entries, context->arena, err));
    /* A stored set ends with its request, so the plan needs its own. */
    set->outer = s->from;
    if (!s->from->entries)
        TD_TRY(td_set_stored(&set->outer, context, s->from->model, err));
    set->prefix = (td_text){td_set_at(s->from, first).name.data, length};
    return TD_OK;
}

static void hash_stripping(td_hash *hash, const void *what)
{
    const stripping *s = what;
    td_set_hash(hash, s->from);
    td_hash_field(hash, s->prefix.data, s->prefix.length);
}

static uint64_t stripping_memory(const void *what)
{
    return 2 * sizeof(td_entry) * find_stripped(&(size_t){0}, what);
}

static td_status strip_prefix(const td_tensor_set **set, const td_context *context, td_text prefix,
                              td_error *err)
{
    static const td_plan_kind kind = {sizeof **set, hash_stripping, stripping_memory,
                                      make_stripped};
    const void *plan;
    TD_TRY(td_plan_get(&plan, context, &kind, &(stripping){*set, prefix}, err));
    *set = plan;
    return TD_OK;
}

/* ---- names=transformers ---- */

static bool is_gguf(const td_model *model)
{
    return strcmp(model->format, "gguf") == 0;
}

/* Whether a set that is not a GGUF's has transformers' names already. */
static td_status check_names(const td_tensor_set *set, td_error *err)
{
    static const struct {
        const char *prefix, *owner;
    } foreign[] = {{"blk.", "llama.cpp's"},
                   {"token_embd.", "llama.cpp's"},
                   {"tok_embeddings.", "Meta's and Mistral's own"}};
    const td_model *model = set->model;
    if (strcmp(model->format, "safetensors") != 0 && strcmp(model->format, "pytorch") != 0)
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "names=transformers knows no names of %s files; leave it out",
                       model->format);
    for (size_t i = 0; i < TD_COUNT(foreign); i++) {
        size_t at = td_set_seek(set, td_text_of(foreign[i].prefix));
        td_text name = at < set->count ? td_set_at(set, at).name : td_text_of("");
        if (td_starts_with(name.data, foreign[i].prefix))
            return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                           "'%.*s' is one of %s names, and names=transformers translates only a "
                           "GGUF file's",
                           TD_SHOW(name), foreign[i].owner);
    }
    bool is_known = td_model_file(model, td_text_of("config.json"));
    for (size_t i = 0; i < set->count && !is_known; i++)
        is_known = td_matches_any(td_set_at(set, i).name.data,
                                  "*embed_tokens.weight *wte.weight *word_embeddings.weight "
                                  "model.layers.[0-9]* lm_head.weight");
    if (is_known)
        return TD_OK;
    return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                   "it has no config.json, and its names are not those of a language model in "
                   "transformers; leave names= out");
}

td_status td_set_as_transformers(const td_tensor_set **set, const td_context *context,
                                 const td_tensor_set *from, td_error *err)
{
    return (is_gguf(from->model) ? td_set_from_gguf : td_set_unquantized)(set, context, from, err);
}

td_status td_set_in_form(const td_tensor_set **set, const td_context *context,
                         const td_model *model, const td_form *form, bool dequantized,
                         td_error *err)
{
    dequantized |= form->lora_count || (form->as_transformers && is_gguf(model));
    TD_TRY((dequantized ? td_set_dequantized : td_set_stored)(set, context, model, err));
    if (form->prefix.data)
        TD_TRY(strip_prefix(set, context, form->prefix, err));
    if (form->as_transformers && !is_gguf(model))
        TD_TRY(check_names(*set, err));
    if (form->as_transformers && dequantized)
        TD_TRY(td_set_as_transformers(set, context, *set, err));
    return form->lora_count ? td_set_merged(set, context, *set, form->loras, form->lora_count, err)
                            : TD_OK;
}
