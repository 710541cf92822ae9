#include "server/commands/new_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <sys/random.h>
#include <unistd.h>

#include "core/base/file.h"
#include "core/base/util.h"
#include "server/commands/disk.h"

static char hidden_path[PATH_MAX];

static void remove_and_die(int number)
{
    unlink(hidden_path);
    signal(number, SIG_DFL);
    raise(number);
}

static void catch_signals(void)
{
    static const int fatal[] = {SIGINT,  SIGTERM, SIGQUIT, SIGPIPE,
                                SIGALRM, SIGUSR1, SIGUSR2, SIGXCPU};
    for (size_t i = 0; i < TD_COUNT(fatal); i++)
        signal(fatal[i], remove_and_die);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) /* as it is under nohup */
        signal(SIGHUP, remove_and_die);
}

static td_status fail_write(const td_new_file *file, int errnum, td_error *err)
{
    return td_fail_errno(err, errnum, "cannot write %s", file->path);
}

td_status td_new_file_open(td_new_file *file, const char *path, uint64_t size, td_error *err)
{
    *file = (td_new_file){path, -1};
    uint64_t unique;
    if (getrandom(&unique, sizeof unique, 0) != sizeof unique)
        return fail_write(file, errno, err);
    if (snprintf(hidden_path, sizeof hidden_path, "%.*s.tensord-%016jx.tmp",
                 (int)(td_base_name(path) - path), path, (uintmax_t)unique) >= PATH_MAX)
        return fail_write(file, ENAMETOOLONG, err);

    catch_signals();
    file->fd = open(hidden_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file->fd < 0)
        return fail_write(file, errno, err);
    td_status status = td_check_space(file->fd, size, path, err);
    if (status != TD_OK)
        td_new_file_discard(file);
    return status;
}

td_status td_new_file_write(const td_new_file *file, const void *bytes, size_t length,
                            td_error *err)
{
    return td_write_all(file->fd, bytes, length) ? TD_OK : fail_write(file, errno, err);
}

static int rename_unless_exists(const char *from, const char *to)
{
    int result = renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE);
    if (result == 0 || (errno != EINVAL && errno != ENOSYS))
        return result;
    if (access(to, F_OK) != 0) /* NFS, for one, does not know the flag */
        return rename(from, to);
    errno = EEXIST;
    return -1;
}

td_status td_new_file_commit(td_new_file *file, bool may_replace, td_error *err)
{
    int fd = file->fd;
    file->fd = -1;
    if (close(fd) != 0 || (may_replace ? rename : rename_unless_exists)(hidden_path, file->path))
        return fail_write(file, errno, err);
    return TD_OK;
}

void td_new_file_discard(td_new_file *file)
{
    if (file->fd >= 0)
        close(file->fd);
    file->fd = -1;
    unlink(hidden_path);
}
