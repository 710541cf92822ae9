/* A commit that tensord makes has 40 hexadecimal digits:
 *
 *     | the tag of the files (32)                      | 0000000 | the branch's number |
 *     | the tag (24) | a digest of the GGUF's path (8) | 0000000 | the branch's number |
 *
 * For a snapshot in a Hugging Face cache, a digest of its name replaces the first 8 digits.
 */
#include "core/hub/branch.h"

#include <stdio.h>
#include <strings.h>

#include "core/base/util.h"
#include "core/hub/converted.h"
#include "core/model/side_json.h"
#include "core/quant/config.h"

enum { GGUF_DIGITS = 8 };

static const td_dtype dtypes[TD_BRANCH_COUNT] = {[1] = TD_F32, TD_F16, TD_BF16};

td_status td_branch_refuse(td_error *err)
{
    td_status code = err->code;
    bool is_transient = code == TD_STALE_FILE || code == TD_MODEL_CHANGED || code == TD_NO_MEMORY ||
                        code == TD_IO_ERROR || code == TD_BAD_REQUEST || code == TD_OVERLOADED ||
                        code == TD_NOT_READY;
    return is_transient ? code : (err->code = TD_MODEL_NOT_FOUND);
}

td_status td_branch_mark_commit(char commit[TD_COMMIT_DIGITS + 1], const td_branch *branch,
                                td_error *err)
{
    snprintf(commit + TD_TAG_DIGITS, TD_COMMIT_DIGITS - TD_TAG_DIGITS + 1, "%08x", branch->number);
    if (branch->pin)
        td_mark_pin(commit, branch->pin);
    if (!branch->gguf || branch->adapter)
        return TD_OK;
    char tag[TD_TAG_DIGITS + 1];
    const char *name = td_base_name(branch->gguf->id);
    td_hash hash = td_hash_begin();
    td_hash_field(&hash, branch->gguf_folder, strlen(branch->gguf_folder));
    td_hash_bytes(&hash, name, strlen(name));
    TD_TRY(td_hash_end_tag(tag, &hash, err));
    memcpy(commit + TD_TAG_DIGITS - GGUF_DIGITS, tag, GGUF_DIGITS);
    return TD_OK;
}

/* ---- Choosing a GGUF ---- */

typedef struct gguf {
    const td_model *model;
    const char *folder; /* "" at the top of the repo */
    td_text stem;       /* its name without shard numbers and extension */
} gguf;

/* Vision projectors, importance matrices and adapters are GGUF files too, but go with a language
 * model rather than being one. For a broken file, only its name can tell. */
static bool is_language_model(const td_model *model)
{
    if (model->code == TD_OK)
        return td_model_tensor(model, td_text_of("token_embd.weight"));
    const char *name = td_base_name(model->id);
    return !strcasestr(name, "mmproj") && strncasecmp(name, "imatrix", strlen("imatrix")) != 0;
}

static void add_ggufs(td_buffer *list, const td_directory *directory, const char *folder,
                      bool wanted(const td_model *), td_arena *arena)
{
    for (size_t i = 0; i < directory->model_count; i++) {
        const td_model *model = directory->models[i];
        const char *name = td_base_name(model->id);
        if (!td_model_is_gguf(model) || !wanted(model))
            continue;
        const char *stem = td_ends_with(name, ".gguf") ? td_model_stem(arena, name) : name;
        list->failed |= !stem;
        if (stem)
            td_buffer_append(list, &(gguf){model, folder, td_text_of(stem)}, sizeof(gguf));
    }
}

/* Where files have one name, as Q4/model.gguf and Q8/model.gguf do, the folder ends the stem. */
static td_status tell_apart(gguf *ggufs, size_t count, td_arena *arena, td_error *err)
{
    bool *is_shared = td_arena_alloc(arena, count + 1);
    if (!is_shared)
        return td_fail_memory(err);
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < count && !is_shared[i]; j++)
            is_shared[i] = i != j && strcasecmp(ggufs[i].stem.data, ggufs[j].stem.data) == 0;
    for (size_t i = 0; i < count; i++) {
        if (!is_shared[i] || !ggufs[i].folder[0])
            continue;
        const char *stem = td_arena_printf(arena, "%s-%s", ggufs[i].stem.data, ggufs[i].folder);
        if (!stem)
            return td_fail_memory(err);
        ggufs[i].stem = td_text_of(stem);
    }
    return TD_OK;
}

/* Large quantizations lie in a subfolder each. Without a language model any GGUF counts, so that
 * the refusal says what it is. */
static td_status find_ggufs(td_buffer *list, const td_directory *repo, td_arena *arena,
                            td_error *err)
{
    add_ggufs(list, repo, "", is_language_model, arena);
    const td_directory *child;
    SLIST_FOREACH (child, &repo->children, sibling)
        add_ggufs(list, child, child->self.name, is_language_model, arena);
    if (!list->length)
        add_ggufs(list, repo, "", td_model_is_gguf, arena);
    TD_TRY(td_arena_adopt(arena, list, err));
    return tell_apart(TD_ITEMS(list, gguf), TD_ITEM_COUNT(list, gguf), arena, err);
}

static bool has_other_weights(const td_directory *directory)
{
    for (size_t i = 0; i < directory->model_count; i++)
        if (!td_model_is_gguf(directory->models[i]))
            return true;
    return directory->is_pipeline;
}

static bool has_main_weights(const td_directory *directory)
{
    return directory->is_pipeline || (directory->main && !td_model_is_gguf(directory->main));
}

static bool starts_word(td_text stem, size_t at)
{
    return at == 0 || strchr("-._ ", stem.data[at - 1]);
}

static bool ends_in(td_text stem, td_text ending)
{
    size_t at = stem.length - ending.length;
    return ending.length <= stem.length && starts_word(stem, at) &&
           strncasecmp(stem.data + at, ending.data, ending.length) == 0;
}

/* Its last words, as few as no other stem ends in. An underscore is not a break here: Q4_K_M. */
static td_text shortest_ending(const gguf *ggufs, size_t count, const gguf *wanted)
{
    td_text stem = wanted->stem, ending = stem;
    for (size_t at = stem.length; at-- > 0;) {
        if (at && !strchr("-. ", stem.data[at - 1]))
            continue;
        ending = (td_text){stem.data + at, stem.length - at};
        size_t fits = 0;
        for (size_t i = 0; i < count; i++)
            fits += ends_in(ggufs[i].stem, ending);
        if (fits == 1)
            break;
    }
    return ending;
}

static const char *advice(const td_branch *branch)
{
    return branch->adapter ? "set revision in adapter_config.json to" : "ask for";
}

static const char *dtype_name(const td_branch *branch)
{
    return branch->dtype == TD_F32 ? "f32" : branch->dtype == TD_F16 ? "f16" : "bf16";
}

static td_status fail_choice(const td_branch *branch, const gguf *ggufs, size_t count,
                             const char *cause, td_error *err)
{
    enum { MAX_LIST_BYTES = 700 };
    td_buffer list = {0};
    for (size_t i = 0; i < count && list.length < MAX_LIST_BYTES; i++) {
        td_text ending = shortest_ending(ggufs, count, &ggufs[i]);
        td_buffer_printf(&list, "%s%s-%.*s", i ? ", " : "", dtype_name(branch), TD_SHOW(ending));
    }
    td_status status = td_fail(err, TD_MODEL_NOT_FOUND, "%s; %s one of %s%s", cause, advice(branch),
                               td_buffer_text(&list), list.length < MAX_LIST_BYTES ? "" : ", ...");
    td_buffer_free(&list);
    return status;
}

/* A whole name outranks the longer ones that end in it. */
static size_t find_by_ending(const gguf **chosen, const gguf *ggufs, size_t count, td_text ending)
{
    size_t fits = 0;
    for (const gguf *g = ggufs; g < ggufs + count; g++) {
        if (ending.data && !ends_in(g->stem, ending))
            continue;
        *chosen = g;
        if (ending.data && td_text_compare(g->stem, ending) == 0)
            return 1;
        fits++;
    }
    return fits;
}

static td_status find_by_commit(const gguf **chosen, const gguf *ggufs, size_t count,
                                td_text commit, td_error *err)
{
    const size_t at = TD_TAG_DIGITS - GGUF_DIGITS;
    for (const gguf *g = ggufs; g < ggufs + count && !*chosen; g++) {
        char marked[TD_COMMIT_DIGITS + 1];
        TD_TRY(td_branch_mark_commit(
            marked, &(td_branch){.gguf = g->model, .gguf_folder = g->folder}, err));
        if (memcmp(commit.data + at, marked + at, GGUF_DIGITS) == 0)
            *chosen = g;
    }
    return TD_OK;
}

/* By the ending of its name, or else by a commit; with neither, the repo's only model. The branch
 * gets none if it shows the main weights, or what is wrong with them. */
static td_status choose_gguf(td_branch *branch, const td_context *context, td_text ending,
                             td_text commit, td_error *err)
{
    if (branch->directory->needs_adapter)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "Ollama runs it with an adapter, which this would lack; export it with "
                       "names=transformers and lora=%.300s/adapter",
                       branch->directory->main->id);
    td_buffer list = {0};
    TD_TRY(find_ggufs(&list, branch->directory, context->arena, err));
    const gguf *ggufs = TD_ITEMS(&list, gguf), *chosen = NULL;
    size_t count = TD_ITEM_COUNT(&list, gguf);
    bool is_alone = count == 1 && !has_other_weights(branch->directory);
    if (ending.data && !count)
        return td_fail(err, TD_MODEL_NOT_FOUND, "it has no GGUF; %s %s", advice(branch),
                       dtype_name(branch));
    if (commit.data && count) {
        TD_TRY(find_by_commit(&chosen, ggufs, count, commit, err));
    } else if (ending.data || (count && !has_main_weights(branch->directory))) {
        size_t fits = find_by_ending(&chosen, ggufs, count, ending);
        if (!ending.data && !is_alone)
            return fail_choice(
                branch, ggufs, count,
                count > 1 ? "it has several GGUFs" : "it has other weights beside its GGUF", err);
        if (fits != 1)
            return fail_choice(
                branch, ggufs, count,
                fits ? "the names of several GGUFs end so" : "no GGUF's name ends so", err);
    }
    if (!chosen)
        return TD_OK;
    branch->gguf = chosen->model;
    branch->gguf_folder = chosen->folder;
    if (!is_alone && !branch->adapter) {
        ending = shortest_ending(ggufs, count, chosen);
        branch->name = td_arena_printf(context->arena, "%s-%.*s", branch->name, TD_SHOW(ending));
    }
    if (chosen->model->code != TD_OK)
        return td_fail(err, chosen->model->code, "model '%.300s': %.700s", chosen->model->id,
                       chosen->model->message);
    return td_arena_check(context->arena, err);
}

/* ---- Finding an adapter's base ---- */

static td_status find_named_base(td_branch *branch, const td_context *context,
                                 const td_snapshot *snapshot, const json_t *config, td_error *err)
{
    const char *name = td_quant_text(config, "base_model_name_or_path", "");
    const char *revision = td_quant_text(config, "revision", "");
    if (!name[0])
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "adapter_config.json has no base_model_name_or_path; set it to the name of "
                       "a served repo");
    td_location base;
    td_text ending = {0};
    TD_TRY(td_locate(&base, snapshot, td_text_of(name), td_text_of(revision), err));
    if (base.repo) /* for the caller to check, should this fail */
        branch->directory = base.repo;
    unsigned number = base.directory ? td_branch_parse(&ending, base.branch) : TD_BRANCH_COUNT;
    if (number >= TD_BRANCH_MERGED && base.repo)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "its base, '%.300s', is not served at the revision '%.100s'; correct "
                       "revision in adapter_config.json, or set it to null",
                       name, revision[0] ? revision : "main");
    if (number >= TD_BRANCH_MERGED)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "its base, '%.300s', is not a served repo; serve it under that name, as "
                       "NAME=DIR, or correct adapter_config.json",
                       name);
    branch->dtype = dtypes[number];
    if (base.directory->main && td_is_peft_adapter(base.directory->main))
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "its base, '%.300s', is an adapter too; correct adapter_config.json, or "
                       "export the model with a lora= for each",
                       name);
    branch->directory = base.directory;
    return choose_gguf(branch, context, ending, (td_text){0}, err) == TD_OK
               ? TD_OK
               : td_error_context(err, "its base, '%.300s'", name);
}

static td_status find_base(td_branch *branch, const td_context *context,
                           const td_snapshot *snapshot, td_error *err)
{
    const td_model *adapter = branch->adapter = branch->directory->main;
    if (!adapter || !td_is_peft_adapter(adapter))
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "it is not a PEFT adapter, which has adapter_model.safetensors or "
                       "adapter_model.bin, and adapter_config.json");
    json_t *config;
    TD_TRY(td_context_admit(context, false, td_side_json_memory(adapter), err));
    if (td_side_json_read(&config, adapter, "adapter_config.json", err) != TD_OK)
        return td_branch_refuse(err);
    td_status status = find_named_base(branch, context, snapshot, config, err);
    json_decref(config);
    return status;
}

td_status td_branch_find(td_branch *branch, const td_context *context, const td_snapshot *snapshot,
                         const td_directory *repo, td_text name, td_error *err)
{
    td_text commit = {0}, ending;
    unsigned number = td_branch_parse(&ending, name);
    if (number == TD_BRANCH_COUNT && name.length == TD_COMMIT_DIGITS && !ending.data &&
        td_is_own_commit(name.data)) {
        commit = name;
        number = (unsigned)td_hex_digit(name.data[TD_COMMIT_DIGITS - 1]);
    }
    if (number >= TD_BRANCH_COUNT)
        return td_fail(err, TD_MODEL_NOT_FOUND, "ask for main, f32, f16 or bf16");

    *branch = (td_branch){td_branch_names[number], number, dtypes[number], repo, .pin = repo->pin};
    if (number == TD_BRANCH_MERGED)
        return find_base(branch, context, snapshot, err);
    return number == TD_BRANCH_MAIN ? TD_OK : choose_gguf(branch, context, ending, commit, err);
}
