#include "core/base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "core/base/versions.h"

/* The last file that this thread closed. Only threads that serve requests keep one. */
static _Thread_local struct {
    bool allowed, held, used_by_request;
    int fd;
    td_stamp stamp;
} kept;

/* Whether the request that this thread serves has read inotify's events. */
static _Thread_local bool has_read_events;

td_file td_file_copy(td_arena *arena, const td_file *file)
{
    return (td_file){td_arena_text(arena, file->name, strlen(file->name)),
                     td_arena_text(arena, file->path, strlen(file->path)), file->stamp};
}

td_status td_file_check_closed(const td_file *file, td_error *err)
{
    if (!file->stamp.has_writer)
        return TD_OK;
    return td_fail(err, TD_MODEL_CHANGED,
                   "%.400s is being written; ask again once its writer has closed it, or touch it "
                   "if there is none",
                   file->name);
}

static td_status fail_stale(const td_file *file, td_error *err)
{
    return td_fail(err, TD_STALE_FILE, "%s is changing on disk; ask again once it is written",
                   file->name);
}

static td_status fail_access(const td_file *file, td_error *err)
{
    if (errno == ENOENT || errno == ENOTDIR || errno == ELOOP || errno == ESTALE)
        return fail_stale(file, err);
    return td_fail_errno(err, errno, "cannot read %s", file->name);
}

/* A request must see every change that was complete when it arrived, so reading the events once is
 * enough. A change after that is caught by td_file_check_unwritten. */
static td_status check_stamp(const td_file *file, const struct stat *info, td_error *err)
{
    td_stamp now = td_stamp_of(info);
    if (td_version_compare(&file->stamp, &now, file->path, -1, !has_read_events) != TD_SAME_VERSION)
        return fail_stale(file, err);
    has_read_events = kept.allowed;
    return TD_OK;
}

td_status td_file_verify(const td_file *file, td_error *err)
{
    struct stat info;
    return stat(file->path, &info) != 0 ? fail_access(file, err) : check_stamp(file, &info, err);
}

static pthread_key_t thread_end;
static bool has_thread_end;

static void drop_kept(void *unused)
{
    (void)unused;
    if (kept.held)
        close(kept.fd);
    kept.held = false;
}

static void make_thread_end(void)
{
    has_thread_end = pthread_key_create(&thread_end, drop_kept) == 0;
}

void td_file_begin_request(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!kept.allowed) {
        pthread_once(&once, make_thread_end);
        kept.allowed = has_thread_end && pthread_setspecific(thread_end, &kept) == 0;
    }
    if (!kept.used_by_request)
        drop_kept(NULL);
    kept.used_by_request = has_read_events = false;
}

void td_file_close(const td_file *file, int fd)
{
    drop_kept(NULL);
    kept.fd = fd;
    kept.stamp = file->stamp;
    kept.held = kept.used_by_request = true;
    if (!kept.allowed)
        drop_kept(NULL);
}

bool td_file_reuse(int *fd, const td_file *file)
{
    if (!kept.held || !td_stamp_equal(&kept.stamp, &file->stamp))
        return false;
    kept.held = false;
    *fd = kept.fd;
    return true;
}

td_status td_file_check_reused(const td_file *file, td_error *err)
{
    has_read_events = false;
    return td_file_verify(file, err);
}

td_status td_file_open(int *fd, const td_file *file, td_error *err)
{
    /* Without O_NONBLOCK, a FIFO put in the file's place would hang the open. */
    *fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (*fd < 0)
        return fail_access(file, err);
    struct stat info;
    td_status status = fstat(*fd, &info) ? fail_access(file, err) : check_stamp(file, &info, err);
    if (status != TD_OK) {
        close(*fd);
        *fd = -1;
    }
    return status;
}

td_status td_file_read(void *dst, const td_file *file, int fd, uint64_t offset, size_t length,
                       td_error *err)
{
    for (size_t done = 0; done < length;) {
        ssize_t got = pread(fd, (char *)dst + done, length - done, (off_t)(offset + done));
        if (got == 0)
            return fail_stale(file, err);
        if (got < 0 && errno != EINTR)
            return fail_access(file, err);
        if (got > 0)
            done += (size_t)got;
    }
    return TD_OK;
}

static bool is_moved(const td_file *file)
{
    struct stat named;
    return stat(file->path, &named) != 0 ? errno == ENOENT || errno == ENOTDIR
                                         : named.st_ino != file->stamp.inode;
}

td_status td_file_check_unwritten(const td_file *file, int fd, td_error *err)
{
    struct stat info;
    if (fstat(fd, &info) != 0)
        return fail_access(file, err);
    td_stamp now = td_stamp_of(&info);
    td_version_match match = td_version_compare(&file->stamp, &now, file->path, fd, true);
    bool is_same = match == TD_SAME_VERSION || (match == TD_UNEXPLAINED_CTIME && is_moved(file));
    return is_same ? TD_OK : fail_stale(file, err);
}

td_status td_file_read_start(void *dst, const td_file *file, size_t length, td_error *err)
{
    int fd;
    TD_TRY(td_file_open(&fd, file, err));
    td_status status = td_file_check_closed(file, err);
    if (status == TD_OK)
        status = td_file_read(dst, file, fd, 0, length, err);
    if (status == TD_OK)
        status = td_file_check_unwritten(file, fd, err);
    close(fd);
    return status;
}

const char *td_base_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool td_path_within(const char *path, const char *directory)
{
    size_t length = strlen(directory);
    return strncmp(path, directory, length) == 0 &&
           (path[length] == '/' || path[length] == '\0' || length == 1);
}

bool td_path_stays_below(const char *path)
{
    if (!path[0] || path[0] == '/' || path[0] == '\\' || path[1] == ':')
        return false;
    for (const char *part = path; *part; part += *part != '\0') {
        size_t length = strcspn(part, "/\\");
        if (length == 2 && part[0] == '.' && part[1] == '.')
            return false;
        part += length;
    }
    return true;
}
