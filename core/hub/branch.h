/* The branches of a repo: main, and those that are computed from it. */
#pragma once

#include "core/array/context.h"
#include "core/hub/locate.h"

/* What a branch shows. It borrows from the snapshot and the context's arena. */
typedef struct td_branch {
    const char *name;
    unsigned number;               /* in td_branch_names */
    td_dtype dtype;                /* TD_DTYPE_UNKNOWN: as stored */
    const td_directory *directory; /* the repo's own or, with an adapter, its base's */
    const char *pin;               /* of the repo's own directory */
    const td_model *gguf;          /* that alone is shown, as a transformers repo; or NULL */
    const char *gguf_folder;       /* the subfolder that holds it, or "" */
    const td_model *adapter;       /* that is merged in; or NULL */
} td_branch;

/* By its name, or by a commit that it may have or have had. TD_MODEL_NOT_FOUND: there is none, and
 * the message says why. */
td_status td_branch_find(td_branch *branch, const td_context *context, const td_snapshot *snapshot,
                         const td_directory *repo, td_text name, td_error *err);

/* Completes a commit, which begins as the tag of the branch's files, so that td_branch_find can
 * tell its branch without listing any. */
td_status td_branch_mark_commit(char commit[TD_COMMIT_DIGITS + 1], const td_branch *branch,
                                td_error *err);

/* Gives an error that is about the repo the code TD_MODEL_NOT_FOUND, and leaves a transient one. */
td_status td_branch_refuse(td_error *err);
