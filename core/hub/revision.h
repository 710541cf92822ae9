/* A repo at one revision: the files and folders that the Hub protocol shows. It is a kept plan, and
 * holds the models that it lists. */
#pragma once

#include "core/hub/branch.h"
#include "core/hub/converted.h"

typedef struct td_repo_entry {
    const char *path;
    uint64_t bytes;
    char tag[TD_BLOB_DIGITS + 1]; /* its ETag, under which clients keep it */
    const td_model *model;        /* that lists the file; NULL for a folder */
    const td_file *file;          /* if it is served as stored; else NULL, and see below */
    const td_view *converted;
} td_repo_entry;

typedef struct td_revision {
    const char *branch; /* its name */
    const char *pin;    /* of the snapshot in a Hugging Face cache that it is made from; or NULL */
    char commit[TD_COMMIT_DIGITS + 1];
    bool is_snapshot; /* the commit is a Hugging Face cache's, and so says nothing of the disk */
    time_t modified;
    /* What its main weights are made from. Either model may be NULL. */
    const td_model *model, *adapter;
    td_dtype dtype;
    bool is_converted;
    const td_repo_entry *entries; /* by path */
    size_t count;
} td_revision;

typedef struct td_revision_query {
    const td_branch *branch;
    bool portable;           /* as in td_member_hash */
    bool is_asked_by_commit; /* of a snapshot in a Hugging Face cache */
} td_revision_query;

/* TD_MODEL_NOT_FOUND: the repo has no such branch, and the message says why. */
td_status td_revision_get(const td_revision **revision, const td_context *context,
                          const td_revision_query *query, td_error *err);
/* NULL when there is none. */
const td_repo_entry *td_revision_entry(const td_revision *revision, td_text path);
