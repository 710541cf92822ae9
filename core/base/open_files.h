/* The few files that one reader has open. Do not use the bytes that were read until
 * td_open_files_check has passed. Zeroed means empty. */
#pragma once

#include "core/base/file.h"

enum { TD_MAX_OPEN_FILES = 4 };

typedef struct td_open_files {
    struct td_open_file {
        const td_file *file;
        int fd;
        bool is_idle;
        bool is_reused;        /* from td_file_reuse, and not checked since */
    } list[TD_MAX_OPEN_FILES]; /* oldest first */
    size_t count;
} td_open_files;

/* Opens the file unless it is open. The descriptor is borrowed, and valid until the next call. */
td_status td_open_files_get(int *fd, td_open_files *files, const td_file *file, td_error *err);
/* The file's descriptor, or -1 if it is not open. */
int td_open_files_find(const td_open_files *files, const td_file *file);
td_status td_open_files_read(void *dst, td_open_files *files, const td_file *file, uint64_t offset,
                             size_t length, td_error *err);

/* Fails if an open file is not the one that was indexed, or may have been written to. */
td_status td_open_files_check(td_open_files *files, td_error *err);
/* Says that the open files may not be needed again. Those that are not used before another file is
 * opened are closed then, so a reader that goes through many shards holds one descriptor. */
void td_open_files_mark_idle(td_open_files *files);
void td_open_files_close(td_open_files *files);
