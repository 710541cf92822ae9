#include "core/hub/check.h"

#include "core/base/clock.h"
#include "core/base/util.h"
#include "core/catalog/watch.h"

/* A larger repo is checked against the disk after any event. Otherwise checks use at most 1/20 of
 * the time. */
enum { MAX_FILES_ALWAYS_WALKED = 128, WALK_HOLDS_MS = 1000, WALK_SHARE = 20 };

static td_status verify_files(td_files files, td_error *err)
{
    td_error cause;
    for (size_t i = 0; i < files.count; i++)
        if (td_file_verify(&files.items[i], &cause) == TD_STALE_FILE)
            return (*err = cause).code;
    return TD_OK;
}

td_status td_repo_check_refs(const td_directory *directory, td_error *err)
{
    TD_TRY(verify_files((td_files){&directory->self, 1}, err));
    return verify_files(directory->refs, err);
}

td_status td_repo_check_cache(const td_directory *directory, td_error *err)
{
    return verify_files(directory->cache_files, err);
}

static td_status verify(const td_directory *directory, bool thorough, td_error *err)
{
    td_error cause;
    if (thorough)
        TD_TRY(td_repo_check_refs(directory, err));
    for (size_t i = 0; i < directory->model_count; i++) {
        const td_model *model = directory->models[i];
        if (model->code == TD_OK)
            TD_TRY(td_model_verify(model, err));
        else if (thorough && td_model_verify(model, &cause) == TD_STALE_FILE)
            return (*err = cause).code;
    }
    if (directory->side_files)
        TD_TRY(td_model_verify(directory->side_files, err));
    const td_directory *child;
    SLIST_FOREACH (child, &directory->children, sibling)
        TD_TRY(verify(child, thorough, err));
    return TD_OK;
}

static td_status verify_large(td_directory *directory, uint64_t events, td_error *err)
{
    uint64_t start = td_now_ms();
    /* A change to a directory above it, or to a link that leads to it, may have no event. */
    if (start < directory->checked_until_ms && events == directory->checked_at_events)
        return td_repo_check_refs(directory, err);
    TD_TRY(verify(directory, true, err));
    uint64_t end = td_now_ms();
    directory->checked_at_events = events;
    directory->checked_until_ms = end + td_max(WALK_HOLDS_MS, (end - start) * WALK_SHARE);
    return TD_OK;
}

td_status td_repo_check(const td_directory *directory, bool thorough, td_error *err)
{
    uint64_t events;
    if (thorough && directory->file_count > MAX_FILES_ALWAYS_WALKED &&
        td_watch_count_events(&events, directory->watch))
        TD_TRY(verify_large((td_directory *)directory, events, err));
    else
        TD_TRY(verify(directory, thorough, err));
    const td_model *model = directory->broken;
    return model ? td_fail(err, model->code, "model '%.300s': %.700s", model->id, model->message)
                 : TD_OK;
}
