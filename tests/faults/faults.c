/* A preloaded library that makes chosen allocations and file calls fail, in the program and in its
 * libraries alike. The test steers it through a shared file, which TD_FAULTS names. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef enum kind { NONE, ALLOCATION, READ, OPEN, LOOKUP, CHANGE } kind;

/* Calls of one kind are counted from 0, and those from `first` to `last` fail. A negative
 * `errnum` is a signal, which is raised before the call goes ahead. */
typedef struct plan {
    _Atomic uint32_t kind;
    _Atomic int32_t errnum;
    _Atomic uint32_t first, last, calls;
} plan;

static plan *shared;

__attribute__((constructor)) static void map_plan(void)
{
    const char *path = getenv("TD_FAULTS");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void *memory = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        abort();
    close(fd);
    shared = memory;
}

static bool fails(kind call)
{
    if (!shared || shared->kind != call)
        return false;
    uint32_t number = shared->calls++;
    if (number < shared->first || number > shared->last)
        return false;
    if (shared->errnum < 0)
        return raise(-shared->errnum) != 0;
    errno = shared->errnum;
    return true;
}

/* NOLINTBEGIN: the names and the parameters are the C library's. */

/* dlsym may allocate, so the next allocator is found by name: a sanitizer's, or else glibc's. */
#define ALLOCATOR(name, next, parameters, arguments)                                   \
    void *__interceptor_##next parameters __attribute__((weak));                       \
    void *__libc_##next parameters;                                                    \
    void *name parameters                                                              \
    {                                                                                  \
        if (fails(ALLOCATION))                                                         \
            return NULL;                                                               \
        return (__interceptor_##next ? __interceptor_##next : __libc_##next)arguments; \
    }

ALLOCATOR(malloc, malloc, (size_t size), (size))
ALLOCATOR(calloc, calloc, (size_t count, size_t size), (count, size))
ALLOCATOR(realloc, realloc, (void *old, size_t size), (old, size))
ALLOCATOR(aligned_alloc, memalign, (size_t alignment, size_t size), (alignment, size))

#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

ssize_t pread64(int fd, void *dst, size_t length, off64_t offset)
{
    return fails(READ) ? -1 : NEXT(pread64)(fd, dst, length, offset);
}

struct dirent64 *readdir64(DIR *directory)
{
    return fails(READ) ? NULL : NEXT(readdir64)(directory);
}

int open64(const char *path, int flags, ...)
{
    va_list args;
    va_start(args, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(args, mode_t) : 0;
    va_end(args);
    return fails(OPEN) ? -1 : NEXT(open64)(path, flags, mode);
}

DIR *opendir(const char *path)
{
    return fails(OPEN) ? NULL : NEXT(opendir)(path);
}

int stat64(const char *path, struct stat64 *info)
{
    return fails(LOOKUP) ? -1 : NEXT(stat64)(path, info);
}

int lstat64(const char *path, struct stat64 *info)
{
    return fails(LOOKUP) ? -1 : NEXT(lstat64)(path, info);
}

int fstat64(int fd, struct stat64 *info)
{
    return fails(LOOKUP) ? -1 : NEXT(fstat64)(fd, info);
}

int fstatat64(int directory, const char *path, struct stat64 *info, int flags)
{
    return fails(LOOKUP) ? -1 : NEXT(fstatat64)(directory, path, info, flags);
}

#define CHANGER(type, name, parameters, arguments)        \
    type name parameters                                  \
    {                                                     \
        return fails(CHANGE) ? -1 : NEXT(name) arguments; \
    }

CHANGER(ssize_t, write, (int fd, const void *bytes, size_t length), (fd, bytes, length))
CHANGER(int, fsync, (int fd), (fd))
CHANGER(int, mkdir, (const char *path, mode_t mode), (path, mode))
CHANGER(int, rmdir, (const char *path), (path))
CHANGER(int, unlink, (const char *path), (path))
CHANGER(int, symlink, (const char *target, const char *path), (target, path))
CHANGER(int, rename, (const char *from, const char *to), (from, to))

/* NOLINTEND */
