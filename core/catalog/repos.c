#include "core/catalog/repos.h"

#include <stdlib.h>

#include "core/model/names.h"

enum { SUFFIX_DIGITS = 8 };

static int repo_order(const void *left, const void *right)
{
    const td_repo *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : (int)a->claim - (int)b->claim;
}

static td_status sort_names(td_snapshot *snapshot, const td_buffer *names, td_error *err)
{
    TD_TRY(td_buffer_check(names, err));
    snapshot->repos_by_name = td_arena_copy(&snapshot->arena, names->data, names->length);
    TD_TRY(td_arena_check(&snapshot->arena, err));
    snapshot->repo_count = TD_ITEM_COUNT(names, td_repo);
    qsort(snapshot->repos_by_name, snapshot->repo_count, sizeof(td_repo), repo_order);
    return TD_OK;
}

/* A directory's names follow each other. This is where those that end at `end` begin. */
static const td_repo *first_name(const td_repo *all, const td_repo *end)
{
    const td_repo *first = end - 1;
    while (first > all && first[-1].directory == first->directory)
        first--;
    return first;
}

/* The first of a directory's names that clients accept and that leads to it; or NULL. If it has a
 * name without a pin, only those count. */
static td_repo *usable_name(const td_snapshot *snapshot, const td_repo *first, const td_repo *end)
{
    for (const td_repo *name = first; name < end && !name->pin == !first->pin; name++) {
        const td_repo *found;
        if (td_is_repo_id(td_repo_id(name)) &&
            td_repo_find(&found, snapshot, td_text_of(name->name), &(td_error){0}) == TD_OK &&
            found && found->directory == name->directory)
            return (td_repo *)found;
    }
    return NULL;
}

/* Repeats the directory's names, made unique by a digest of its place among the ids. */
static td_status add_unique_names(td_buffer *names, const td_repo *first, const td_repo *end,
                                  td_arena *arena, td_error *err)
{
    char tag[TD_TAG_DIGITS + 1];
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, first->place, strlen(first->place));
    TD_TRY(td_hash_end_tag(tag, &hash, err));
    const char *stem = td_make_repo_id(arena, td_repo_id(first));
    for (const td_repo *name = first; stem && name < end; name++) {
        if (td_text_compare(td_repo_id(name), td_repo_id(first)) != 0)
            continue;
        td_repo unique = *name;
        unique.claim = TD_CLAIM_DERIVED;
        unique.name = td_arena_printf(arena, "%s-%.*s%s", stem, SUFFIX_DIGITS, tag,
                                      name->pin ? name->pin - 1 : "");
        TD_TRY(td_arena_check(arena, err));
        unique.pin = name->pin ? strchr(unique.name, '@') + 1 : NULL;
        td_buffer_append(names, &unique, sizeof unique);
    }
    return td_arena_check(arena, err);
}

/* Gives the repo to those of its models that have none yet, and returns how many had one. */
static size_t claim_models(td_snapshot *snapshot, const td_directory *directory,
                           const td_repo *repo)
{
    size_t taken = 0, at;
    for (size_t i = 0; i < directory->model_count; i++) {
        if (!td_snapshot_index_of(&at, snapshot, directory->models[i]))
            continue;
        taken += snapshot->model_repos[at] != NULL;
        if (!snapshot->model_repos[at])
            snapshot->model_repos[at] = repo;
    }
    const td_directory *child;
    SLIST_FOREACH (child, &directory->children, sibling)
        if (repo->directory->commit || child->is_part || td_is_variant_of(child, directory))
            taken += claim_models(snapshot, child, repo);
    return taken;
}

/* Parents are found after their subfolders, so going backwards lets them claim first. */
static void name_models(td_snapshot *snapshot, const td_buffer *names)
{
    const td_repo *all = TD_ITEMS(names, td_repo), *first;
    for (size_t left = TD_ITEM_COUNT(names, td_repo); left; left = (size_t)(first - all)) {
        first = first_name(all, all + left);
        td_repo *repo = usable_name(snapshot, first, all + left);
        if (repo && !claim_models(snapshot, repo->directory, repo))
            repo->is_listed = !repo->pin;
    }
}

/* Copies the names, and adds some for each directory that has lost its own to others. */
static td_status complete_names(td_buffer *names, td_snapshot *snapshot, td_error *err)
{
    const td_repo *first = TD_ITEMS(&snapshot->repos, td_repo);
    for (size_t left = snapshot->repo_count, count; left; left -= count, first += count) {
        for (count = 1; count < left && first[count].directory == first->directory;)
            count++;
        /* A client's copy needs no name beside its source's. */
        if (first->claim != TD_CLAIM_COPY && !usable_name(snapshot, first, first + count))
            TD_TRY(add_unique_names(names, first, first + count, &snapshot->arena, err));
        td_buffer_append(names, first, count * sizeof *first);
    }
    return names->failed || names->length > snapshot->repos.length
               ? sort_names(snapshot, names, err)
               : TD_OK;
}

td_status td_repos_index(td_snapshot *snapshot, td_error *err)
{
    snapshot->model_repos =
        td_arena_alloc(&snapshot->arena, snapshot->model_count * sizeof(td_repo *));
    TD_TRY(sort_names(snapshot, &snapshot->repos, err));
    td_buffer names = {0};
    td_status status = complete_names(&names, snapshot, err);
    if (status == TD_OK)
        name_models(snapshot, &names);
    td_buffer_free(&names);
    return status;
}
