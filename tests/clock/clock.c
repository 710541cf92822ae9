/* A preloaded library that lets a test move the clock of td_limits_now_ms forward. The test steers
 * it through a shared file, which TD_CLOCK names. */
#include <fcntl.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { NS_PER_SECOND = 1000000000, SWEEP_US = 10000 };

static struct {
    _Atomic int64_t offset_ns; /* written by the test */
    _Atomic int64_t sweeps;    /* read by the test */
} * shared;

__attribute__((constructor)) static void map_file(void)
{
    const char *path = getenv("TD_CLOCK");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void *memory = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        abort();
    close(fd);
    shared = memory;
}

/* NOLINTBEGIN: the names and the parameters are the C library's. */

int clock_gettime(clockid_t id, struct timespec *now)
{
    if (syscall(SYS_clock_gettime, id, now) != 0)
        return -1;
    if (shared && id == CLOCK_MONOTONIC_COARSE) {
        int64_t ns = now->tv_nsec + shared->offset_ns;
        now->tv_sec += ns / NS_PER_SECOND;
        now->tv_nsec = ns % NS_PER_SECOND;
    }
    return 0;
}

/* Only the timer thread calls this, between two sweeps of the deadlines. The count tells a test
 * when the daemon has acted on the new time, and the short wait makes that happen soon. */
int sem_clockwait(sem_t *semaphore, clockid_t id, const struct timespec *deadline)
{
    (void)id;
    (void)deadline;
    shared->sweeps++;
    usleep(SWEEP_US);
    return sem_trywait(semaphore);
}

/* NOLINTEND */
