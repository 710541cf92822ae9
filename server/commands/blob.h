/* A file's content under the name that the Hub gives it. A binary file, or one of over 10 MiB, is
 * named by its SHA-256, as in Git LFS. Any other is named by its SHA-1 as a git object. */
#pragma once

#include "core/model/names.h"
#include "core/stats/pass.h"

typedef struct td_blob {
    const char *path; /* in the repo */
    const td_file *source;
    char name[TD_BLOB_DIGITS + 1];
} td_blob;

/* These read the whole file a chunk at a time, report that to `work`, and fail with TD_STALE_FILE
 * if it changes meanwhile. */

/* Fills in the name. */
td_status td_blob_find_name(td_blob *blob, const td_work *work, td_error *err);
/* Makes a new, read-only file and syncs it. Fails unless the bytes that it wrote have that name. */
td_status td_blob_copy(const td_blob *blob, const char *target, const td_work *work, td_error *err);

typedef enum td_blob_state { TD_BLOB_ABSENT, TD_BLOB_DAMAGED, TD_BLOB_SOUND } td_blob_state;

/* Whether the file at `stored` has the blob's content. */
td_status td_blob_verify(td_blob_state *state, const td_blob *blob, const char *stored,
                         const td_work *work, td_error *err);
