/* A commit that tensord makes has 40 hexadecimal digits:
 *
 *     | the tag of the files (32)                      | 0000000 | the branch's number |
 *     | the tag (28) | a digest of the GGUF's name (4) | 0000000 | the branch's number |
 */
#include "core/hub/branch.h"

#include <stdio.h>
#include <strings.h>

#include "core/base/util.h"
#include "core/hub/converted.h"
#include "core/model/side_json.h"
#include "core/quant/config.h"

enum { MAIN, MERGED = 4, GGUF_DIGITS = 4 };

const char *const td_branch_names[TD_BRANCH_COUNT] = {"main", "f32", "f16", "bf16", "merged"};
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
    if (!branch->gguf || branch->adapter)
        return TD_OK;
    char tag[TD_TAG_DIGITS + 1];
    const char *name = td_base_name(branch->gguf->id);
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, name, strlen(name));
    TD_TRY(td_hash_end_tag(tag, &hash, err));
    memcpy(commit + TD_TAG_DIGITS - GGUF_DIGITS, tag, GGUF_DIGITS);
    return TD_OK;
}

/* ---- Choosing a GGUF ---- */

typedef struct gguf {
    const td_model *model;
    td_text stem; /* its name without shard numbers and extension */
} gguf;

static bool is_gguf(const td_model *model)
{
    return model->format && strcmp(model->format, "gguf") == 0;
}

/* Large quantizations lie in a subfolder each. Vision projectors and importance matrices are GGUF
 * files too, but go with a model rather than being one. */
static void find_ggufs(td_buffer *list, const td_directory *directory, td_arena *arena, bool is_top)
{
    for (size_t i = 0; i < directory->model_count; i++) {
        const td_model *model = directory->models[i];
        const char *name = td_base_name(model->id);
        if (!is_gguf(model) || td_matches_any(name, "*mmproj* imatrix* *[.-]imatrix.gguf"))
            continue;
        const char *stem = td_ends_with(name, ".gguf") ? td_model_stem(arena, name) : name;
        list->failed |= !stem;
        if (stem)
            td_buffer_append(list, &(gguf){model, td_text_of(stem)}, sizeof(gguf));
    }
    const td_directory *child;
    if (is_top)
        SLIST_FOREACH (child, &directory->children, sibling)
            find_ggufs(list, child, arena, false);
}

static bool has_other_weights(const td_directory *directory)
{
    for (size_t i = 0; i < directory->model_count; i++)
        if (!is_gguf(directory->models[i]))
            return true;
    return directory->is_pipeline;
}

static bool starts_word(td_text stem, size_t at)
{
    return at == 0 || strchr("-._", stem.data[at - 1]);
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
        if (at && !strchr("-.", stem.data[at - 1]))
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

static td_status fail_choice(const td_branch *branch, const gguf *ggufs, size_t count,
                             const char *cause, td_error *err)
{
    enum { MAX_LIST_BYTES = 700 };
    td_buffer list = {0};
    for (size_t i = 0; i < count && list.length < MAX_LIST_BYTES; i++) {
        td_text ending = shortest_ending(ggufs, count, &ggufs[i]);
        td_buffer_printf(&list, "%s%s-%.*s", i ? ", " : "", td_branch_names[branch->number],
                         TD_SHOW(ending));
    }
    td_status status = td_fail(err, TD_MODEL_NOT_FOUND, "%s; ask for one of %s%s", cause,
                               td_buffer_text(&list), list.length < MAX_LIST_BYTES ? "" : ", ...");
    td_buffer_free(&list);
    return status;
}

/* By the ending of its name, or else by a commit; with neither, the only one. */
static td_status choose_gguf(td_branch *branch, const td_context *context, td_text ending,
                             td_text commit, td_error *err)
{
    td_buffer list = {0};
    find_ggufs(&list, branch->directory, context->arena, true);
    TD_TRY(td_arena_adopt(context->arena, &list, err));
    const gguf *ggufs = TD_ITEMS(&list, gguf), *chosen = NULL;
    size_t count = TD_ITEM_COUNT(&list, gguf), fits = 0;
    for (size_t i = 0; i < count; i++) {
        char marked[TD_COMMIT_DIGITS + 1];
        size_t at = TD_TAG_DIGITS - GGUF_DIGITS;
        if (commit.data)
            TD_TRY(td_branch_mark_commit(marked, &(td_branch){.gguf = ggufs[i].model}, err));
        if (commit.data ? memcmp(commit.data + at, marked + at, GGUF_DIGITS) == 0
                        : !ending.data || ends_in(ggufs[i].stem, ending)) {
            chosen = &ggufs[i];
            fits++;
        }
    }
    bool has_main = has_other_weights(branch->directory);
    if (!ending.data && (commit.data ? fits != 1 : has_main || !count))
        return TD_OK; /* the main weights, or what is wrong with them */
    if (!count)
        return td_fail(err, TD_MODEL_NOT_FOUND, "it has no GGUF; ask for %s",
                       td_branch_names[branch->number]);
    if (fits != 1 && branch->adapter)
        return td_fail(err, TD_MODEL_NOT_FOUND, "its base is a repo of several GGUFs");
    if (fits != 1)
        return fail_choice(branch, ggufs, count,
                           !ending.data ? "it has several GGUFs"
                           : fits       ? "the names of several GGUFs end so"
                                        : "no GGUF's name ends so",
                           err);
    branch->gguf = chosen->model;
    if (count > 1 || has_main) {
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
    const char *revision = td_quant_text(config, "revision", "main");
    if (!name[0])
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "adapter_config.json has no base_model_name_or_path; set it to the name of "
                       "a served repo");
    if (strcmp(revision, "main") != 0 &&
        !(name = td_arena_printf(context->arena, "%s@%s", name, revision)))
        return td_fail_memory(err);
    const td_repo *base;
    TD_TRY(td_repo_find(&base, snapshot, td_text_of(name), err));
    if (!base)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "its base, '%.300s', is not a served repo; serve it under that name, as "
                       "NAME=DIR, or correct adapter_config.json",
                       name);
    branch->directory = base->directory;
    return TD_OK;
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
    td_text commit = {0}, ending = name, word;
    td_text_next(&word, &ending, '-');
    unsigned number = 0;
    while (number < TD_BRANCH_COUNT && !td_text_is(word, td_branch_names[number]))
        number++;
    if (number == TD_BRANCH_COUNT && name.length == TD_COMMIT_DIGITS && !ending.data &&
        td_is_own_commit(name.data)) {
        commit = name;
        number = (unsigned)td_hex_digit(name.data[TD_COMMIT_DIGITS - 1]);
    }
    if (number >= TD_BRANCH_COUNT || (ending.data && (!dtypes[number] || !ending.length)))
        return td_fail(err, TD_MODEL_NOT_FOUND, "ask for main, f32, f16 or bf16");

    *branch = (td_branch){td_branch_names[number], number, dtypes[number], .directory = repo};
    if (number == MERGED) {
        TD_TRY(find_base(branch, context, snapshot, err));
        commit = (td_text){0};
    }
    return number == MAIN ? TD_OK : choose_gguf(branch, context, ending, commit, err);
}
