#include "core/catalog/snapshot.h"

#include <limits.h>
#include <search.h>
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

static void forget_file(void *known)
{
    td_table_unref(((td_known_file *)known)->table);
}

void td_snapshot_unref(td_snapshot *snapshot)
{
    if (!snapshot || --snapshot->references > 0)
        return;
    for (size_t i = 0; i < TD_ITEM_COUNT(&snapshot->model_list, added_model); i++)
        td_model_unref(TD_ITEMS(&snapshot->model_list, added_model)[i].model);
    for (size_t i = 0; i < TD_ITEM_COUNT(&snapshot->unlisted, td_model *); i++)
        td_model_unref(TD_ITEMS(&snapshot->unlisted, td_model *)[i]);
    td_buffer_free(&snapshot->unlisted);
    td_buffer_free(&snapshot->repos);
    tdestroy(snapshot->known_files, forget_file);
    td_buffer_free(&snapshot->model_list);
    td_buffer_free(&snapshot->alias_list);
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
    return !at || strcmp(aliases[at].name, aliases[at - 1].name) != 0;
}

static bool alias_owner(td_text *name, const void *aliases, size_t at)
{
    *name = td_text_of(((const td_alias *)aliases)[at].model->id);
    return true;
}

/* Names with a commit, "org/name@commit", are not suggested. */
static bool repo_name(td_text *name, const void *repos, size_t at)
{
    *name = td_text_of(((const td_repo *)repos)[at].name);
    return !memchr(name->data, '@', name->length);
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

    td_nearest nearest = {.wanted = name, .most = TD_MAX_NEAREST};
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

td_status td_repo_fail_missing(const td_snapshot *snapshot, td_text name, td_error *err)
{
    const td_repo *repos = snapshot->repos_by_name;
    size_t count = snapshot->repo_count;
    char pinned[PATH_MAX];
    snprintf(pinned, sizeof pinned, "%.*s@", (int)name.length, name.data);
    size_t at = td_names_seek(repo_name, repos, count, td_text_of(pinned));
    if (at < count && td_starts_with(repos[at].name, pinned) &&
        strrchr(repos[at].name, '@') == repos[at].name + name.length)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "the served cache has no weights at refs/main of '%.*s'; ask for "
                       "revision %.100s, or download the repo again",
                       TD_SHOW(name), repos[at].name + name.length + 1);

    /* Of names that are equally near, those of the first served directory are suggested. */
    if (count <= TD_FEW_NAMES)
        repos = TD_ITEMS(&snapshot->repos, td_repo);
    td_nearest nearest = {.wanted = name, .most = TD_MAX_NEAREST};
    td_nearest_search(&nearest, repo_name, repos, count);
    return td_fail(err, TD_MODEL_NOT_FOUND,
                   "no repo is named '%.*s'%s a repo is a directory, name or org/name, that holds "
                   "a model",
                   TD_SHOW(name), nearest.count ? td_nearest_hint(&nearest) : ";");
}

/* ---- Filling ---- */

static int path_order(const void *a, const void *b)
{
    return strcmp(((const td_known_file *)a)->path, ((const td_known_file *)b)->path);
}

td_known_file *td_snapshot_known_file(const td_snapshot *snapshot, const char *path)
{
    td_known_file key = {.path = path}, **node = tfind(&key, &snapshot->known_files, path_order);
    return node ? *node : NULL;
}

td_status td_snapshot_add_file(td_known_file **known, td_snapshot *snapshot, td_table *table,
                               td_error *err)
{
    td_known_file entry = {.path = table->file.path, .table = table};
    *known = td_arena_copy(&snapshot->arena, &entry, sizeof entry);
    if (*known && tsearch(*known, &snapshot->known_files, path_order))
        return TD_OK;
    td_table_unref(table);
    return td_fail_memory(err);
}

td_status td_snapshot_add_model(td_snapshot *snapshot, td_model *model, td_error *err)
{
    added_model added = {model, snapshot->model_list.length};
    td_buffer_append(&snapshot->model_list, &added, sizeof added);
    if (snapshot->model_list.failed)
        td_model_unref(model);
    return td_buffer_check(&snapshot->model_list, err);
}

td_status td_snapshot_add_unlisted(td_snapshot *snapshot, td_model *model, td_error *err)
{
    td_buffer_append(&snapshot->unlisted, &model, sizeof(td_model *));
    if (snapshot->unlisted.failed)
        td_model_unref(model);
    return td_buffer_check(&snapshot->unlisted, err);
}

void td_snapshot_add_alias(td_snapshot *snapshot, td_model *model, td_text prefix, const char *name)
{
    td_alias alias = {
        td_arena_printf(&snapshot->arena, "%.*s%s", (int)prefix.length, prefix.data, name), model};
    if (alias.name && alias.name[0])
        td_buffer_append(&snapshot->alias_list, &alias, sizeof alias);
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

static int repo_order(const void *left, const void *right)
{
    const td_repo *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : (int)a->claim - (int)b->claim;
}

static void seal_models(td_snapshot *snapshot)
{
    td_buffer_sort(&snapshot->model_list, sizeof(added_model), added_order);
    for (size_t i = 0; i < TD_ITEM_COUNT(&snapshot->model_list, added_model); i++) {
        td_model *model = TD_ITEMS(&snapshot->model_list, added_model)[i].model;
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

/* Drops repeats, the aliases of unlisted models, and those that an id outranks. */
static void seal_aliases(td_snapshot *snapshot)
{
    td_buffer_sort(&snapshot->alias_list, sizeof(td_alias), alias_name_order);
    for (size_t i = 0; i < TD_ITEM_COUNT(&snapshot->alias_list, td_alias); i++) {
        td_alias alias = TD_ITEMS(&snapshot->alias_list, td_alias)[i];
        size_t kept = snapshot->alias_count;
        if (td_snapshot_model(snapshot, td_text_of(alias.model->id)) == alias.model &&
            !td_snapshot_model(snapshot, td_text_of(alias.name)) &&
            (!kept || alias_name_order(&snapshot->aliases[kept - 1], &alias) != 0))
            snapshot->aliases[snapshot->alias_count++] = snapshot->aliases_by_model[kept] = alias;
    }
    qsort(snapshot->aliases_by_model, snapshot->alias_count, sizeof(td_alias), alias_owner_order);
}

td_status td_snapshot_seal(td_snapshot *snapshot, td_error *err)
{
    size_t models = TD_ITEM_COUNT(&snapshot->model_list, added_model);
    snapshot->models = td_arena_alloc(&snapshot->arena, models * sizeof(td_model *));
    snapshot->aliases = td_arena_alloc(&snapshot->arena, snapshot->alias_list.length);
    snapshot->aliases_by_model = td_arena_alloc(&snapshot->arena, snapshot->alias_list.length);
    snapshot->repos_by_name =
        td_arena_copy(&snapshot->arena, snapshot->repos.data, snapshot->repos.length);
    if (snapshot->arena.failed || snapshot->alias_list.failed)
        return td_fail_memory(err);
    snapshot->repo_count = TD_ITEM_COUNT(&snapshot->repos, td_repo);
    qsort(snapshot->repos_by_name, snapshot->repo_count, sizeof(td_repo), repo_order);
    seal_models(snapshot);
    seal_aliases(snapshot);
    td_buffer_free(&snapshot->alias_list);
    return TD_OK;
}
