#include "server/commands/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "core/base/file.h"

td_path td_path_of(const char *format, ...)
{
    td_path path;
    va_list args;
    va_start(args, format);
    vsnprintf(path.text, sizeof path.text, format, args);
    va_end(args);
    return path;
}

bool td_write_all(int fd, const void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t written = write(fd, (const char *)bytes + done, length - done);
        if (written < 0 && errno != EINTR)
            return false;
        if (written > 0)
            done += (size_t)written;
    }
    return true;
}

td_status td_check_space(int fd, uint64_t size, const char *what, td_error *err)
{
    struct statvfs disk; /* some file systems state no size */
    if (fstatvfs(fd, &disk) != 0 || !disk.f_blocks || size <= disk.f_bfree * disk.f_frsize)
        return TD_OK;
    return td_fail(err, TD_IO_ERROR,
                   "no space for %s: it needs %ju bytes, and its disk has %ju free", what,
                   (uintmax_t)size, (uintmax_t)disk.f_bavail * disk.f_frsize);
}

td_status td_sync(const char *path, td_error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    /* EINVAL: the file system, such as SMB for a directory, has nothing to sync. */
    td_status status = fd >= 0 && (fsync(fd) == 0 || errno == EINVAL)
                           ? TD_OK
                           : td_fail_errno(err, errno, "cannot sync %s", path);
    if (fd >= 0)
        close(fd);
    return status;
}

td_status td_make_directories(const char *path, td_error *err)
{
    struct stat info;
    if (!path[0] || (stat(path, &info) == 0 && S_ISDIR(info.st_mode)))
        return TD_OK;
    size_t length = (size_t)(td_base_name(path) - path);
    TD_TRY(td_make_directories(td_path_of("%.*s", (int)(length - (length > 0)), path).text, err));
    if (mkdir(path, 0777) != 0 && (errno != EEXIST || stat(path, &info) || !S_ISDIR(info.st_mode)))
        return td_fail_errno(err, errno, "cannot make the directory %s", path);
    return td_sync(td_path_of("%s/..", path).text, err);
}

/* ---- Trees ---- */

static int name_order(const FTSENT **a, const FTSENT **b)
{
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

static td_status walk(FTS *tree, const char *top, td_walk_fn *visit, void *context, td_error *err)
{
    for (FTSENT *entry; (errno = 0, entry = fts_read(tree));) {
        int info = entry->fts_info;
        if (entry->fts_number || (info == FTS_NS && entry->fts_errno == ENOENT))
            continue;
        if (info == FTS_NS || info == FTS_DNR || info == FTS_ERR)
            return td_fail_errno(err, entry->fts_errno, "cannot read %s", entry->fts_path);
        if (entry->fts_level == FTS_ROOTLEVEL)
            continue;
        const char *name = entry->fts_path + strlen(top);
        TD_TRY(visit(context, entry, name + strspn(name, "/"), err));
        if (entry->fts_number)
            fts_set(tree, entry, FTS_SKIP);
    }
    return errno ? td_fail_errno(err, errno, "cannot read %s", top) : TD_OK;
}

td_status td_walk_tree(const char *top, td_walk_fn *visit, void *context, td_error *err)
{
    char *const tops[] = {(char *)top, NULL};
    FTS *tree = fts_open(tops, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, name_order);
    if (!tree)
        return td_fail_errno(err, errno, "cannot read %s", top);
    td_status status = walk(tree, top, visit, context, err);
    fts_close(tree);
    return status;
}

static td_status remove_entry(void *context, FTSENT *entry, const char *name, td_error *err)
{
    (void)context, (void)name;
    if (entry->fts_info != FTS_D && (entry->fts_info == FTS_DP ? rmdir : unlink)(entry->fts_path))
        return td_fail_errno(err, errno, "cannot remove %s", entry->fts_path);
    return TD_OK;
}

td_status td_remove_tree(const char *top, td_error *err)
{
    if (unlink(top) == 0 || errno == ENOENT) /* a link is removed, and not what it leads to */
        return TD_OK;
    if (errno == EISDIR) {
        TD_TRY(td_walk_tree(top, remove_entry, NULL, err));
        if (rmdir(top) == 0)
            return TD_OK;
    }
    return td_fail_errno(err, errno, "cannot remove %s", top);
}
