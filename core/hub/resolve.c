#include "core/hub/resolve.h"

#include "core/hub/check.h"

td_status td_resolve_repo(const td_directory **directory, const td_repo_query *query, td_error *err)
{
    td_location location;
    td_text ending;
    *directory = NULL;
    TD_TRY(td_locate(&location, query->snapshot, query->repo, query->revision, err));
    if (location.directory) {
        *directory = location.directory;
        return td_repo_check(location.directory, query->thorough, err);
    }
    /* A cache without a main is no repo to those who ask for main or a branch of it. */
    if (td_branch_parse(&ending, location.branch) == TD_BRANCH_COUNT)
        *directory = location.repo;
    return location.repo && query->thorough ? td_repo_check_cache(location.repo, err) : TD_OK;
}

static td_status get_located(const td_revision **revision, const td_location *location,
                             const td_repo_query *query, td_error *err)
{
    td_text name = location->branch;
    td_branch branch = {0};
    if (td_branch_find(&branch, query->context, query->snapshot, location->directory, name, err) !=
        TD_OK) {
        /* The base may just have gained the ref that the adapter names. */
        if (branch.adapter && query->thorough)
            TD_TRY(td_repo_check_cache(branch.directory, err));
        return err->code;
    }
    if (branch.adapter && td_repo_check(branch.directory, query->thorough, err) != TD_OK)
        return td_error_context(err, "its base");
    td_revision_query wanted = {&branch, query->snapshot->portable_revisions,
                                location->is_asked_by_commit};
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
    td_location location;
    TD_TRY(td_locate(&location, query->snapshot, query->repo, query->revision, err));
    td_status status =
        location.directory
            ? get_located(revision, &location, query, err)
            : td_fail(err, TD_MODEL_NOT_FOUND, "ask for main, f32, f16 or bf16%s",
                      directory && directory->pin
                          ? ", or for a ref or commit whose snapshot in the cache has weights"
                          : "");
    if (status != TD_MODEL_NOT_FOUND)
        return status;
    return td_error_context(err, "repo '%.*s' has no revision '%.*s'", TD_SHOW(query->repo),
                            TD_SHOW(query->revision));
}

/* Checks each cached repo whose name is one or two of the parts before the first '@'. */
static td_status check_caches_in(const td_snapshot *snapshot, td_text name, td_error *err)
{
    td_text rest = {0}, part;
    td_text_next(&rest, &name, '@');
    for (const char *previous = rest.data; td_text_next(&part, &rest, '/'); previous = part.data) {
        td_text pair = {previous, (size_t)(part.data - previous) + part.length};
        const td_repo *pin = td_repo_next_pin(snapshot, pair, NULL);
        pin = pin ? pin : td_repo_next_pin(snapshot, part, NULL);
        if (pin)
            TD_TRY(td_repo_check_cache(pin->directory, err));
    }
    return TD_OK;
}

td_status td_resolve_model(td_model **model, const td_snapshot *snapshot, td_text name,
                           bool thorough, td_error *err)
{
    td_status status = td_snapshot_resolve(model, snapshot, name, err);
    if (thorough && status == TD_MODEL_NOT_FOUND)
        TD_TRY(check_caches_in(snapshot, name, err));
    const td_repo *repo = thorough && status == TD_OK ? td_repo_of(snapshot, *model) : NULL;
    const char *pin = repo ? repo->directory->pin : NULL;
    bool follows_ref = pin && !memmem(name.data, name.length, pin, strlen(pin));
    return follows_ref ? td_repo_check_refs(repo->directory, err) : status;
}
