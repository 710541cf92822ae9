#include "server/commands/permissions.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/xattr.h>

static const char acl_name[] = "system.posix_acl_access";

/* The group that a new file's group bits stand for. With an ACL they stand for more than that. */
static const gid_t no_group = (gid_t)-1;

/* Which of S_IRWXG and S_IRWXO surely have `access`, S_IROTH or S_IXOTH, to this one path. */
static mode_t classes_with(mode_t access, const char *path, gid_t group)
{
    struct stat info;
    if (stat(path, &info) != 0)
        return 0;
    bool its_group = info.st_mode & access << 3, others = info.st_mode & access;
    if (info.st_gid != group || getxattr(path, acl_name, NULL, 0) > 0)
        its_group = others = its_group && others;
    return (its_group ? S_IRWXG : 0) | (others ? S_IRWXO : 0);
}

/* Which of S_IRWXG and S_IRWXO can enter every directory above a canonical path. This overwrites
 * `path`. */
static mode_t classes_reaching(char *path, gid_t group)
{
    mode_t classes = S_IRWXG | S_IRWXO;
    for (char *slash; (slash = strrchr(path, '/')) && slash > path;) {
        *slash = '\0';
        classes &= classes_with(S_IXOTH, path, group);
    }
    return classes;
}

/* Whether a directory above the open file is closed to all but its owner. */
static bool lies_in_private(int fd, gid_t group)
{
    char link[32], real[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return realpath(link, real) && !classes_reaching(real, group);
}

void td_limit_readers(int fd, const char *path, td_model *const *models, size_t count)
{
    struct stat made, replaced;
    if (fstat(fd, &made) != 0)
        return;
    gid_t group = fgetxattr(fd, acl_name, NULL, 0) > 0 ? no_group : made.st_gid;
    mode_t mask = umask(0), mode = 0666 & ~mask;
    umask(mask);
    if (stat(path, &replaced) == 0)
        mode = replaced.st_mode & (S_IRWXU | classes_with(S_IROTH, path, group));

    bool is_hidden_anyway = lies_in_private(fd, group);
    for (size_t i = 0; i < count; i++)
        for (const td_member *m = models[i]->members;
             m < models[i]->members + models[i]->weight_count; m++) {
            char real[PATH_MAX];
            mode &= S_IRWXU | classes_with(S_IROTH, m->file.path, group);
            if (!is_hidden_anyway)
                mode &=
                    S_IRWXU | (realpath(m->file.path, real) ? classes_reaching(real, group) : 0);
        }
    fchmod(fd, mode);
}
