#include "core/hub/resolve.h"

#include "core/hub/check.h"

td_status td_resolve_repo(const td_directory **directory, const td_repo_query *query, td_error *err)
{
    const td_repo *repo = NULL;
    if (query->revision.length == TD_COMMIT_DIGITS) {
        const char *pinned = td_arena_printf(query->context->arena, "%.*s@%.*s",
                                             TD_SHOW(query->repo), TD_SHOW(query->revision));
        TD_TRY(pinned ? td_repo_find(&repo, query->snapshot, td_text_of(pinned), err)
                      : td_fail_memory(err));
    }
    if (!repo)
        TD_TRY(td_repo_find(&repo, query->snapshot, query->repo, err));
    *directory = repo ? repo->directory : NULL;
    return repo ? td_repo_check(repo->directory, query->thorough, err) : TD_OK;
}

static td_status get_named(const td_revision **revision, const td_directory *directory,
                           const td_repo_query *query, td_error *err)
{
    td_text name = query->revision;
    bool names_snapshot = directory->commit && td_text_is(name, directory->commit);
    td_branch branch;
    TD_TRY(td_branch_find(&branch, query->context, query->snapshot, directory,
                          !name.length || names_snapshot ? td_text_of("main") : name, err));
    if (branch.adapter && td_repo_check(branch.directory, query->thorough, err) != TD_OK)
        return td_error_context(err, "its base");
    td_revision_query wanted = {&branch, query->snapshot->portable_revisions, names_snapshot};
    TD_TRY(td_revision_get(revision, query->context, &wanted, err));
    bool is_commit = name.length == TD_COMMIT_DIGITS && !memchr(name.data, '-', name.length);
    if (is_commit && !td_text_is(name, (*revision)->commit))
        return td_fail(err, TD_MODEL_NOT_FOUND, "its files have changed; ask for %s again",
                       (*revision)->branch);
    return TD_OK;
}

td_status td_resolve_revision(const td_revision **revision, const td_directory *directory,
                              const td_repo_query *query, td_error *err)
{
    td_status status = get_named(revision, directory, query, err);
    if (status != TD_MODEL_NOT_FOUND)
        return status;
    return td_error_context(err, "repo '%.*s' has no revision '%.*s'", TD_SHOW(query->repo),
                            TD_SHOW(query->revision));
}
