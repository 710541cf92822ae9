#include "core/hub/check.h"

static td_status verify(const td_directory *directory, bool thorough, td_error *err)
{
    td_error cause;
    if (thorough &&
        (td_file_verify(&directory->self, &cause) == TD_STALE_FILE ||
         (directory->ref.path && td_file_verify(&directory->ref, &cause) == TD_STALE_FILE)))
        return (*err = cause).code;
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

/* Without main weights, any sound model will do. */
static td_status check_weights(const td_directory *directory, td_error *err)
{
    const td_model *model = directory->main;
    for (size_t i = 0; !directory->main && i < directory->model_count; i++)
        if (!model || directory->models[i]->code == TD_OK)
            model = directory->models[i];
    if (!model || model->code == TD_OK)
        return TD_OK;
    return td_fail(err, model->code, "model '%.300s': %.700s", model->id, model->message);
}

td_status td_repo_check(const td_directory *directory, bool thorough, td_error *err)
{
    TD_TRY(verify(directory, thorough, err));
    const td_directory *part;
    SLIST_FOREACH (part, &directory->children, sibling)
        if (part->is_part && part->main)
            TD_TRY(check_weights(part, err));
    return check_weights(directory, err);
}
