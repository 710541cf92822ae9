/* Files as they were when indexed, and reading them only while they still are. */
#pragma once

#include "core/base/arena.h"
#include "core/base/stamp.h"

typedef struct td_file {
    const char *name; /* as listed */
    const char *path; /* as opened: through any links, so that a retargeted link is noticed */
    td_stamp stamp;
} td_file;

/* Where a run of bytes begins in a file. */
typedef struct td_extent {
    const td_file *file;
    uint64_t offset;
} td_extent;

/* Copies its strings into the arena, which is marked as failed if memory runs out. */
td_file td_file_copy(td_arena *arena, const td_file *file);

/* TD_MODEL_CHANGED if a writer had it open when it was indexed. Its bytes are not to be served. */
td_status td_file_check_closed(const td_file *file, td_error *err);

/* These fail with TD_STALE_FILE when the file is gone or is not the one that was indexed. */
td_status td_file_verify(const td_file *file, td_error *err);
td_status td_file_open(int *fd, const td_file *file, td_error *err);
/* Closes the file, or keeps it for this thread to reuse; see td_file_begin_request. */
void td_file_close(const td_file *file, int fd);
/* Gives the descriptor that this thread has kept, if it is this file's. It checks nothing: call
 * td_file_check_reused after reading, which replaces both td_file_verify and
 * td_file_check_unwritten. */
bool td_file_reuse(int *fd, const td_file *file);
td_status td_file_check_reused(const td_file *file, td_error *err);
td_status td_file_read(void *dst, const td_file *file, int fd, uint64_t offset, size_t length,
                       td_error *err);
/* Opens the file, reads its first `length` bytes, checks as below, and closes it. */
td_status td_file_read_start(void *dst, const td_file *file, size_t length, td_error *err);
/* Call after reading. Fails if the open file may have been written to. A file that was only
 * deleted, moved or replaced by a rename still has its bytes, and passes. */
td_status td_file_check_unwritten(const td_file *file, int fd, td_error *err);

/* Call at the start of each request. The thread then reads inotify's events once for all the
 * request's checks, and keeps the last file that it closed, since opening one costs a fifth of a
 * small request. That file is closed after a request without it, or when the thread ends. */
void td_file_begin_request(void);

/* What follows the last slash. */
const char *td_base_name(const char *path);
/* Whether path is directory or lies below it. Both must be canonical. */
bool td_path_within(const char *path, const char *directory);
/* Whether a path found inside a file is relative and has no ".." part. */
bool td_path_stays_below(const char *path);
