#include "core/catalog/snapshot.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/log.h"
#include "core/base/nearest.h"

enum { MAX_CANDIDATES_SHOWN = 8 };

typedef struct added_model {
    td_model *model;
    size_t order;
} added_model;

td_snapshot *td_snapshot_new(void)
{
    td_snapshot *snapshot = calloc(1, sizeof *snapshot);
    if (snapshot)
        snapshot->references = 1;
    return snapshot;
}

td_snapshot *td_snapshot_ref(td_snapshot *snapshot)
{
    snapshot->references++;
    return snapshot;
}

void td_snapshot_unref(td_snapshot *snapshot)
{
    if (!snapshot || --snapshot->references > 0)
        return;
    for (size_t i = 0; i < TD_ITEM_COUNT(&snapshot->sections, td_section_node); i++)
        td_section_unref(TD_ITEMS(&snapshot->sections, td_section_node)[i].section);
    td_buffer_free(&snapshot->sections);
    td_buffer_free(&snapshot->repos);
    td_arena_free(&snapshot->arena);
    free(snapshot);
}

/* ---- Lookups ---- */

static bool model_id(td_text *name, const void *models, size_t at)
{
    *name = td_text_of(((td_model *const *)models)[at]->id);
    return true;
}

/* An alias that several models share is suggested once. */
static bool alias_name(td_text *name, const void *array, size_t at)
{
    const td_alias *aliases = array;
    *name = td_text_of(aliases[at].name);
    return !aliases[at].is_pin && (!at || strcmp(aliases[at].name, aliases[at - 1].name) != 0);
}

static bool alias_owner(td_text *name, const void *aliases, size_t at)
{
    *name = td_text_of(((const td_alias *)aliases)[at].model->id);
    return true;
}

static bool repo_name(td_text *name, const void *repos, size_t at)
{
    const td_repo *repo = &((const td_repo *)repos)[at];
    *name = td_text_of(repo->name);
    return !repo->pin;
}

/* Finds where `wanted` is or would be among sorted names, and returns how many equal it. */
static size_t find_run(size_t *first, td_name_at_fn *name_at, const void *array, size_t count,
                       td_text wanted)
{
    size_t end = *first = td_names_seek(name_at, array, count, wanted);
    for (td_text name; end < count; end++) {
        name_at(&name, array, end);
        if (td_text_compare(name, wanted) != 0)
            break;
    }
    return end - *first;
}

td_model *td_snapshot_model(const td_snapshot *snapshot, td_text id)
{
    size_t at, count = find_run(&at, model_id, snapshot->models, snapshot->model_count, id);
    return count ? snapshot->models[at] : NULL;
}

bool td_snapshot_index_of(size_t *at, const td_snapshot *snapshot, const td_model *model)
{
    *at = td_names_seek(model_id, snapshot->models, snapshot->model_count, td_text_of(model->id));
    return *at < snapshot->model_count && snapshot->models[*at] == model;
}

bool td_snapshot_has_alias(const td_snapshot *snapshot, td_text name)
{
    size_t at;
    return find_run(&at, alias_name, snapshot->aliases, snapshot->alias_count, name) > 0;
}

size_t td_snapshot_aliases_of(const td_alias **aliases, const td_snapshot *snapshot,
                              const td_model *model)
{
    size_t at, count = find_run(&at, alias_owner, snapshot->aliases_by_model, snapshot->alias_count,
                                td_text_of(model->id));
    *aliases = snapshot->aliases_by_model + at;
    return count;
}

static td_status fail_ambiguous(const td_alias *aliases, size_t count, td_error *err)
{
    td_buffer ids = {0};
    for (size_t i = 0; i < count && i < MAX_CANDIDATES_SHOWN; i++)
        td_buffer_printf(&ids, "%s'%s'", i ? ", " : "", aliases[i].model->id);
    td_status status = td_fail(
        err, TD_AMBIGUOUS_ALIAS, "'%.200s' fits %zu models; use one of their ids: %s%s",
        aliases->name, count, td_buffer_text(&ids), count > MAX_CANDIDATES_SHOWN ? ", ..." : "");
    td_buffer_free(&ids);
    return status;
}

td_status td_snapshot_resolve(td_model **model, const td_snapshot *snapshot, td_text name,
                              td_error *err)
{
    *model = td_snapshot_model(snapshot, name);
    if (*model)
        return TD_OK;
    size_t at, count = find_run(&at, alias_name, snapshot->aliases, snapshot->alias_count, name);
    if (count > 1)
        return fail_ambiguous(snapshot->aliases + at, count, err);
    if (count == 1) {
        *model = snapshot->aliases[at].model;
        return TD_OK;
    }

    td_nearest nearest = {.wanted = name, .max_count = TD_MAX_NEAREST};
    td_nearest_search(&nearest, model_id, snapshot->models, snapshot->model_count);
    td_nearest_search(&nearest, alias_name, snapshot->aliases, snapshot->alias_count);
    return td_fail(err, TD_MODEL_NOT_FOUND, "no model is named '%.*s'%s GET /models lists them all",
                   TD_SHOW(name), nearest.count ? td_nearest_hint(&nearest) : ";");
}

td_status td_repo_find(const td_repo **found, const td_snapshot *snapshot, td_text name,
                       td_error *err)
{
    size_t at,
        count = find_run(&at, repo_name, snapshot->repos_by_name, snapshot->repo_count, name);
    *found = count ? &snapshot->repos_by_name[at] : NULL;
    if (count < 2 || (*found)[0].claim != (*found)[1].claim)
        return TD_OK;
    return td_fail(err, TD_AMBIGUOUS_ALIAS,
                   "'%.*s' fits several served directories; serve the one that you mean under a "
                   "name of its own, as org/name=DIR",
                   TD_SHOW(name));
}

const td_repo *td_repo_next_pin(const td_snapshot *snapshot, td_text name, const td_repo *last)
{
    const td_repo *repos = snapshot->repos_by_name, *end = repos + snapshot->repo_count;
    char start[PATH_MAX];
    snprintf(start, sizeof start, "%.*s@", (int)name.length, name.data);
    const td_repo *next =
        last ? last + 1
             : repos + td_names_seek(repo_name, repos, snapshot->repo_count, td_text_of(start));
    for (; next < end && td_starts_with(next->name, start); next++)
        if (td_repo_is_pin_of(next, name))
            return next;
    return NULL;
}

const td_repo *td_repo_of(const td_snapshot *snapshot, const td_model *model)
{
    size_t at;
    return td_snapshot_index_of(&at, snapshot, model) ? snapshot->model_repos[at] : NULL;
}

td_status td_repo_fail_missing(const td_snapshot *snapshot, td_text name, td_error *err)
{
    const td_repo *repos = snapshot->repos_by_name, *pin = td_repo_next_pin(snapshot, name, NULL);
    size_t count = snapshot->repo_count;
    if (pin)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "the served cache has no weights at refs/main of '%.*s'; ask for "
                       "revision %.100s, or download the repo again",
                       TD_SHOW(name), pin->pin);

    /* Of names that are equally near, those of the first served directory are suggested. */
    if (count <= TD_FEW_NAMES) {
        repos = TD_ITEMS(&snapshot->repos, td_repo);
        count = TD_ITEM_COUNT(&snapshot->repos, td_repo);
    }
    td_nearest nearest = {.wanted = name, .max_count = TD_MAX_NEAREST};
    td_nearest_search(&nearest, repo_name, repos, count);
    return td_fail(err, TD_MODEL_NOT_FOUND,
                   "no repo is named '%.*s'%s a repo is a directory, name or org/name, that holds "
                   "a model",
                   TD_SHOW(name), nearest.count ? td_nearest_hint(&nearest) : ";");
}

/* ---- Filling ---- */

td_status td_snapshot_add_section(td_snapshot *snapshot, td_section *section, td_error *err)
{
    td_buffer_append(&snapshot->sections, &(td_section_node){.section = section},
                     sizeof(td_section_node));
    if (snapshot->sections.failed)
        td_section_unref(section);
    return td_buffer_check(&snapshot->sections, err);
}

void td_snapshot_end_section(td_snapshot *snapshot, size_t at, const td_directory *directory)
{
    td_section_node *node = &TD_ITEMS(&snapshot->sections, td_section_node)[at];
    node->descendants = TD_ITEM_COUNT(&snapshot->sections, td_section_node) - at - 1;
    node->directory = directory;
    const td_section *section = node->section;
    snapshot->is_unsettled |= section->is_unsettled;
    for (size_t i = 0; i < TD_ITEM_COUNT(&section->findings, td_finding); i++) {
        const td_finding *found = &TD_ITEMS(&section->findings, td_finding)[i];
        if (found->type != TD_FOUND_REPO)
            continue;
        td_repo repo = td_found_repo(node, found);
        if (repo.directory->is_repo)
            td_buffer_append(&snapshot->repos, &repo, sizeof repo);
    }
}

static int added_order(const void *left, const void *right)
{
    const added_model *a = left, *b = right;
    int order = strcmp(a->model->id, b->model->id);
    return order ? order : (a->order > b->order) - (a->order < b->order);
}

static int alias_name_order(const void *left, const void *right)
{
    const td_alias *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : strcmp(a->model->id, b->model->id);
}

static int alias_owner_order(const void *left, const void *right)
{
    const td_alias *a = left, *b = right;
    int order = strcmp(a->model->id, b->model->id);
    return order ? order : strcmp(a->name, b->name);
}

static void gather(td_buffer *models, td_buffer *aliases, const td_section *section)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&section->findings, td_finding); i++) {
        const td_finding *found = &TD_ITEMS(&section->findings, td_finding)[i];
        if (found->type == TD_FOUND_MODEL)
            td_buffer_append(models, &(added_model){found->model, models->length},
                             sizeof(added_model));
        else if (found->type == TD_FOUND_ALIAS || found->type == TD_FOUND_PIN_ALIAS)
            td_buffer_append(
                aliases, &(td_alias){found->name, found->model, found->type == TD_FOUND_PIN_ALIAS},
                sizeof(td_alias));
    }
}

static void index_models(td_snapshot *snapshot, td_buffer *added)
{
    td_buffer_sort(added, sizeof(added_model), added_order);
    for (size_t i = 0; i < TD_ITEM_COUNT(added, added_model); i++) {
        td_model *model = TD_ITEMS(added, added_model)[i].model;
        if (i && strcmp(snapshot->models[snapshot->model_count - 1]->id, model->id) == 0) {
            td_log("two models have the id %s, and only the first is served; give their "
                   "directories different names, as NAME=DIR",
                   model->id);
            continue;
        }
        snapshot->models[snapshot->model_count++] = model;
        snapshot->broken_count += model->code != TD_OK;
    }
}

/* Drops repeats, aliases that are also ids, and the aliases of models that were dropped. */
static void index_aliases(td_snapshot *snapshot, td_buffer *added, bool has_all_models)
{
    td_buffer_sort(added, sizeof(td_alias), alias_name_order);
    for (size_t i = 0, at = 0; i < TD_ITEM_COUNT(added, td_alias); i++) {
        td_alias alias = TD_ITEMS(added, td_alias)[i];
        size_t kept = snapshot->alias_count;
        int order = 1;
        while (at < snapshot->model_count &&
               (order = strcmp(snapshot->models[at]->id, alias.name)) < 0)
            at++;
        if (order != 0 &&
            (has_all_models ||
             td_snapshot_model(snapshot, td_text_of(alias.model->id)) == alias.model) &&
            (!kept || alias_name_order(&snapshot->aliases[kept - 1], &alias) != 0))
            snapshot->aliases[snapshot->alias_count++] = snapshot->aliases_by_model[kept] = alias;
    }
    qsort(snapshot->aliases_by_model, snapshot->alias_count, sizeof(td_alias), alias_owner_order);
}

td_status td_snapshot_seal(td_snapshot *snapshot, td_error *err)
{
    td_buffer models = {0}, aliases = {0};
    for (size_t i = 0; i < TD_ITEM_COUNT(&snapshot->sections, td_section_node); i++)
        gather(&models, &aliases, TD_ITEMS(&snapshot->sections, td_section_node)[i].section);
    td_arena *arena = &snapshot->arena;
    size_t model_count = TD_ITEM_COUNT(&models, added_model);
    snapshot->models = td_arena_alloc(arena, model_count * sizeof(td_model *));
    snapshot->aliases = td_arena_alloc(arena, aliases.length);
    snapshot->aliases_by_model = td_arena_alloc(arena, aliases.length);
    arena->failed |= models.failed || aliases.failed;
    if (!arena->failed) {
        index_models(snapshot, &models);
        index_aliases(snapshot, &aliases, snapshot->model_count == model_count);
    }
    td_buffer_free(&models);
    td_buffer_free(&aliases);
    return td_arena_check(arena, err);
}
