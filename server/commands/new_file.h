/* A file that appears whole or not at all. It is written under a hidden name beside its own, which
 * a failure or a fatal signal removes. A process has one at a time. */
#pragma once

#include <stdbool.h>

#include "core/base/error.h"

typedef struct td_new_file {
    const char *path;
    int fd;
} td_new_file;

/* At first only its owner can read the file. Fails at once if the disk has no room for `size`
 * bytes. After a success, the caller must call discard, even if it commits. */
td_status td_new_file_open(td_new_file *file, const char *path, uint64_t size, td_error *err);
td_status td_new_file_write(const td_new_file *file, const void *bytes, size_t length,
                            td_error *err);
/* Gives the file its name. */
td_status td_new_file_commit(td_new_file *file, bool may_replace, td_error *err);
/* Removes whatever was not committed. */
void td_new_file_discard(td_new_file *file);
