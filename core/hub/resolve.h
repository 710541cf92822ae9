/* From the names that a client gives to a revision or a model, checked against the disk. Every
 * look-up goes through the given snapshot. */
#pragma once

#include "core/hub/revision.h"

typedef struct td_repo_query {
    const td_context *context;
    const td_snapshot *snapshot;
    td_text repo;
    td_text revision; /* see locate.h; empty for main */
    bool thorough;    /* as in td_repo_check */
} td_repo_query;

/* Finds the directory that the revision is made from, and checks it. *directory is NULL if there is
 * no such repo, and td_repo_fail_missing then has the error. */
td_status td_resolve_repo(const td_directory **directory, const td_repo_query *query,
                          td_error *err);
/* Given that directory. TD_MODEL_NOT_FOUND: the repo has no such revision. */
td_status td_resolve_revision(const td_revision **revision, const td_directory *directory,
                              const td_repo_query *query, td_error *err);

/* td_snapshot_resolve, but with `thorough` it fails with TD_STALE_FILE if the name may have got
 * another meaning in a Hugging Face cache, where a ref moves while the model's files stay. */
td_status td_resolve_model(td_model **model, const td_snapshot *snapshot, td_text name,
                           bool thorough, td_error *err);
