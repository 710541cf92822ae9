/* What tells one version of a file from another. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

typedef struct td_stamp {
    uint64_t device, inode, size;
    struct timespec mtime;
    /* When the content may last have changed: the ctime, unless versions.c has corrected it. */
    struct timespec changed;
    bool has_writer;
} td_stamp;

static inline td_stamp td_stamp_of(const struct stat *info)
{
    return (td_stamp){.device = info->st_dev,
                      .inode = info->st_ino,
                      .size = (uint64_t)info->st_size,
                      .mtime = info->st_mtim,
                      .changed = info->st_ctim};
}

static inline bool td_same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

static inline bool td_is_later(struct timespec a, struct timespec b)
{
    return a.tv_sec > b.tv_sec || (a.tv_sec == b.tv_sec && a.tv_nsec > b.tv_nsec);
}

/* Whether both have the same inode, size and mtime. A write that restores the mtime passes. */
static inline bool td_stamp_alike(const td_stamp *a, const td_stamp *b)
{
    return a->device == b->device && a->inode == b->inode && a->size == b->size &&
           td_same_time(a->mtime, b->mtime);
}

static inline bool td_stamp_equal(const td_stamp *a, const td_stamp *b)
{
    return td_stamp_alike(a, b) && td_same_time(a->changed, b->changed) &&
           a->has_writer == b->has_writer;
}
