#include "core/hub/repo_names.h"

#include "core/base/nearest.h"

static bool name_at(td_text *name, const void *repos, size_t at)
{
    *name = td_text_of(((const td_repo *)repos)[at].name);
    return true;
}

static const td_repo *first_listed(const td_snapshot *snapshot, size_t at)
{
    const td_repo *repos = snapshot->repos_by_name;
    for (; at < snapshot->repo_count; at++)
        if (repos[at].is_listed)
            return &repos[at];
    return NULL;
}

const td_repo *td_repo_seek(const td_snapshot *snapshot, td_text from)
{
    return first_listed(
        snapshot, td_names_seek(name_at, snapshot->repos_by_name, snapshot->repo_count, from));
}

const td_repo *td_repo_next(const td_snapshot *snapshot, const td_repo *repo)
{
    return first_listed(snapshot, (size_t)(repo - snapshot->repos_by_name) + 1);
}
