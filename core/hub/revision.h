/* A repo at one revision: the files and folders that the Hub protocol shows. It is put together for
 * each request, and borrows from the snapshot. */
#pragma once

#include "core/catalog/directory.h"
#include "core/hub/converted.h"
#include "core/model/names.h"

enum { TD_BRANCH_COUNT = 4 };

typedef struct td_branch {
    const char *name;
    td_dtype dtype; /* TD_DTYPE_UNKNOWN: as stored */
} td_branch;

/* main comes first. */
extern const td_branch td_branches[TD_BRANCH_COUNT];

/* By its name, or by a commit that it may have or have had. NULL when there is none. */
const td_branch *td_branch_find(td_text revision);

typedef struct td_repo_entry {
    const char *path;
    uint64_t bytes;
    char tag[TD_BLOB_DIGITS + 1]; /* its ETag, under which clients keep it */
    td_model *model;              /* that lists the file; NULL for a folder */
    const td_file *file;          /* as stored; or NULL, and then: */
    const td_converted *converted;
    const td_converted_file *converted_file;
} td_repo_entry;

typedef struct td_revision {
    const td_directory *directory;
    const td_branch *branch;
    bool portable; /* as in td_member_hash */
    const td_engine *engine;
    bool is_asked_by_commit; /* of a snapshot in a Hugging Face cache */

    char commit[TD_COMMIT_DIGITS + 1];
    bool is_snapshot; /* the commit is a Hugging Face cache's, and so says nothing of the disk */
    bool is_edited;
    time_t modified;
    td_buffer entries; /* td_repo_entry, by path */
    td_arena arena;
} td_revision;

/* Fills in the fields from `commit` on, given those before it. TD_MODEL_NOT_FOUND: the repo has no
 * such branch, and the message says why. It is to be freed even after a failure. */
td_status td_revision_read(td_revision *revision, td_error *err);
void td_revision_free(td_revision *revision);

/* NULL when there is none. */
const td_repo_entry *td_revision_entry(const td_revision *revision, td_text path);
/* Fills an empty view of the entry's model with the file's bytes. */
td_status td_repo_entry_plan(td_view *view, const td_repo_entry *entry, td_error *err);
