#include "core/catalog/repos.h"

#include "core/base/nearest.h"

static const td_repo *end_of_repos(const td_snapshot *snapshot)
{
    const td_repo *repos = TD_ITEMS(&snapshot->repos, td_repo);
    return repos ? repos + TD_ITEM_COUNT(&snapshot->repos, td_repo) : NULL;
}

td_status td_repo_find(const td_repo **found, const td_snapshot *snapshot, td_text name,
                       td_error *err)
{
    const td_repo *best = NULL, *rival = NULL;
    for (const td_repo *r = TD_ITEMS(&snapshot->repos, td_repo); r != end_of_repos(snapshot); r++) {
        if (!td_text_is(name, r->name))
            continue;
        if (!best || r->claim < best->claim) {
            best = r;
            rival = NULL;
        } else if (best->claim == r->claim) {
            rival = r;
        }
    }
    *found = best;
    if (!rival)
        return TD_OK;
    return td_fail(err, TD_AMBIGUOUS_ALIAS,
                   "'%.*s' fits several served directories; serve the one that you mean under a "
                   "name of its own, as org/name=DIR",
                   TD_SHOW(name));
}

td_status td_repo_fail_missing(const td_snapshot *snapshot, td_text name, td_error *err)
{
    td_nearest nearest = {.wanted = name, .most = TD_MAX_NEAREST};
    for (const td_repo *r = TD_ITEMS(&snapshot->repos, td_repo); r != end_of_repos(snapshot); r++) {
        const char *at = strrchr(r->name, '@');
        if (!at)
            td_nearest_offer(&nearest, td_text_of(r->name));
        else if (!td_text_compare(name, (td_text){r->name, (size_t)(at - r->name)}))
            return td_fail(err, TD_MODEL_NOT_FOUND,
                           "the served cache has no weights at refs/main of '%.*s'; ask for "
                           "revision %.100s, or download the repo again",
                           TD_SHOW(name), at + 1);
    }
    return td_fail(err, TD_MODEL_NOT_FOUND,
                   "no repo is named '%.*s'%s a repo is a directory, name or org/name, that holds "
                   "a model",
                   TD_SHOW(name), nearest.count ? td_nearest_hint(&nearest) : ";");
}
