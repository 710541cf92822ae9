/* What the commands that write need from a file system. */
#pragma once

#include <fts.h>
#include <limits.h>
#include <stdbool.h>

#include "core/base/error.h"

/* A path that is too long is cut at PATH_MAX bytes, which every system call refuses. */
typedef struct td_path {
    char text[PATH_MAX + 1];
} td_path;

TD_PRINTF(1, 2) td_path td_path_of(const char *format, ...);

/* False, with errno set, if it fails. */
bool td_write_all(int fd, const void *bytes, size_t length);
/* Fails unless the open file's disk has room for `size` more bytes. `what` needs them. */
td_status td_check_space(int fd, uint64_t size, const char *what, td_error *err);
/* Returns once a file's bytes, or a directory's entries, would survive a loss of power. */
td_status td_sync(const char *path, td_error *err);
/* Makes the directory and those above it that are missing, and syncs each one's parent. */
td_status td_make_directories(const char *path, td_error *err);

/* Visits everything below `top` in the order of names, and each directory both before (FTS_D) and
 * after (FTS_DP) its entries. It follows no link but `top` itself, which may be absent. `name` is
 * the path from `top` on. Setting entry->fts_number at FTS_D skips that directory. */
typedef td_status td_walk_fn(void *context, FTSENT *entry, const char *name, td_error *err);
td_status td_walk_tree(const char *top, td_walk_fn *visit, void *context, td_error *err);
/* Removes a directory, if it exists, with all that it holds. */
td_status td_remove_tree(const char *top, td_error *err);
