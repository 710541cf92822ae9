#include "core/base/versions.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/queue.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/base/util.h"

/* A transfer can go on after its file has left the catalog, and still needs the record. */
enum { KEEP_UNUSED_MS = 10 * 60 * 1000 };

enum { ZFS_MAGIC = 0x2fc12fc1, BCACHEFS_MAGIC = (int)0xca451a4e };

/* On other file systems a writer may be on another machine. NFS and SMB also refuse leases as if
 * there were a writer when there is none. */
static const uint32_t local_file_systems[] = {
    EXT4_SUPER_MAGIC,      XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
    F2FS_SUPER_MAGIC,      TMPFS_MAGIC,     RAMFS_MAGIC,
    OVERLAYFS_SUPER_MAGIC, ZFS_MAGIC,       (uint32_t)BCACHEFS_MAGIC};

typedef struct record {
    td_stamp stamp;                /* of the current version; first, as by_inode's key */
    struct timespec ctime;         /* at the last refresh */
    struct timespec settled_ctime; /* at the last refresh that found no writer */
    int watch;                     /* or -1 */
    bool is_local;
    bool is_deleted; /* a file with the same inode number is a new file */

    bool is_written;   /* since the last refresh */
    bool is_left_open; /* the last write has had no close */
    bool saw_attrib;   /* since the last refresh */

    uint64_t listed_in, refreshed_in; /* the numbers of the last scans that did so */
    uint64_t used_ms;
    LIST_ENTRY(record) link;
} record;

static struct {
    /* Held while a record is refreshed or dropped. Lock it before `lock`. `lock` is never held
     * during a call on a file, so a hung mount does not block readers of other files. */
    pthread_mutex_t refreshing;
    pthread_mutex_t lock;
    LIST_HEAD(, record) all;
    void *by_inode, *by_watch;
    atomic_int inotify;
    int wake;
    uint64_t scan, watches_left, events;
    bool warned;
} table = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, .inotify = -1};

/* ---- Records. All of these need `lock`. ---- */

static int inode_order(const void *left, const void *right)
{
    const td_stamp *a = left, *b = right;
    if (a->inode != b->inode)
        return a->inode < b->inode ? -1 : 1;
    return (a->device > b->device) - (a->device < b->device);
}

static int watch_order(const void *a, const void *b)
{
    return ((const record *)a)->watch - ((const record *)b)->watch;
}

static record *find(const td_stamp *stamp)
{
    record **node = tfind(stamp, &table.by_inode, inode_order);
    return node ? *node : NULL;
}

static void drop_watch(record *r)
{
    if (r->watch < 0)
        return;
    tdelete(r, &table.by_watch, watch_order);
    if (table.inotify >= 0)
        inotify_rm_watch(table.inotify, r->watch);
    r->watch = -1;
    r->is_left_open = false;
    table.watches_left++;
}

static void drop(record *r)
{
    drop_watch(r);
    tdelete(r, &table.by_inode, inode_order);
    LIST_REMOVE(r, link);
    free(r);
}

/* ---- Events ---- */

/* Returns whether a scan is needed. */
static bool apply(const struct inotify_event *event)
{
    if (event->mask & IN_Q_OVERFLOW) { /* events were lost, so trust no watch until the next scan */
        for (record *r = LIST_FIRST(&table.all); r; r = LIST_NEXT(r, link))
            drop_watch(r);
        return true;
    }
    record **node = tfind(&(record){.watch = event->wd}, &table.by_watch, watch_order);
    if (!node)
        return false;
    record *r = *node;
    if (event->mask & (IN_ATTRIB | IN_MOVE_SELF)) {
        r->saw_attrib = true;
        table.events++;
        return false;
    }
    bool is_first_write = !r->is_written;
    r->is_written = true;
    r->is_left_open = event->mask & IN_MODIFY;
    r->is_deleted = event->mask & IN_IGNORED;
    if (r->is_deleted)
        drop_watch(r);
    return is_first_write;
}

/* Locks the table, and optionally applies every event so far. */
static void lock_table(bool reads_events)
{
    int waiting = 0;
    if (reads_events && table.inotify >= 0)
        ioctl(table.inotify, FIONREAD, &waiting);
    pthread_mutex_lock(&table.lock);
    _Alignas(struct inotify_event) char events[4096];
    bool needs_scan = false;
    for (ssize_t length; waiting > 0 && (length = read(table.inotify, events, sizeof events)) > 0;
         waiting -= (int)length)
        for (const char *at = events; at < events + length;) {
            const struct inotify_event *event = (const void *)at;
            needs_scan |= apply(event);
            at += sizeof *event + event->len;
        }
    table.events += needs_scan;
    if (needs_scan)
        eventfd_write(table.wake, 1);
}

uint64_t td_versions_read_events(void)
{
    lock_table(true);
    uint64_t events = table.events;
    pthread_mutex_unlock(&table.lock);
    return events;
}

/* Files get half of the user's watches. The rest are for directories and other programs. */
static uint64_t share_of_watches(void)
{
    enum { OLD_DEFAULT = 8192 };
    char text[32] = "";
    FILE *file = fopen("/proc/sys/fs/inotify/max_user_watches", "re");
    size_t length = file ? fread(text, 1, sizeof text, file) : 0;
    if (file)
        fclose(file);
    uint64_t limit;
    return (td_parse_u64(&limit, td_text_trim((td_text){text, length})) ? limit : OLD_DEFAULT) / 2;
}

int td_versions_watch(int wake)
{
    table.wake = wake;
    table.watches_left = share_of_watches();
    int inotify = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    table.inotify = inotify;
    return inotify;
}

void td_versions_close(void)
{
    if (table.inotify >= 0)
        close(table.inotify);
    table.inotify = -1;
    while (!LIST_EMPTY(&table.all))
        drop(LIST_FIRST(&table.all));
}

/* ---- Refreshing a record from its file. All of these need `refreshing`. ---- */

static bool is_on_local_file_system(const char *path, uint64_t device)
{
    static uint64_t last_device;
    static bool is_known, is_local;
    struct statfs info;
    if (is_known && device == last_device) /* on NFS, asking costs a round trip */
        return is_local;
    is_known = statfs(path, &info) == 0;
    last_device = device;
    is_local = false;
    for (size_t i = 0; is_known && i < TD_COUNT(local_file_systems); i++)
        is_local |= (uint32_t)info.f_type == local_file_systems[i];
    return is_local;
}

/* The inode itself is watched, since a write through a hard link elsewhere causes no event in its
 * directory. */
static void add_watch(record *r, const char *path, bool may_add)
{
    const uint32_t events = IN_MODIFY | IN_CLOSE_WRITE | IN_ATTRIB | IN_MOVE_SELF | IN_MASK_CREATE;
    int watch = may_add ? inotify_add_watch(table.inotify, path, events) : -1;
    if (watch < 0 && (!may_add || errno == ENOSPC) && !table.warned) {
        table.warned = true;
        td_log("out of inotify watches, so some files are checked by their timestamps alone; raise "
               "the sysctl fs.inotify.max_user_watches");
    }
    if (watch < 0)
        return;
    pthread_mutex_lock(&table.lock);
    r->watch = watch;
    table.watches_left--;
    if (!tsearch(r, &table.by_watch, watch_order))
        drop_watch(r);
    pthread_mutex_unlock(&table.lock);
}

typedef struct file_state {
    td_stamp stamp;
    bool is_readable;
    bool lease_works; /* so stamp.has_writer is exact. It needs ownership, or CAP_LEASE */
} file_state;

/* While the lease lasts, another program's non-blocking open fails, so it is dropped at once. */
static void try_lease(file_state *s, int fd)
{
    fcntl(fd, F_SETSIG, SIGURG); /* such an open signals us: SIGURG is ignored, SIGIO would kill */
    bool is_granted = fcntl(fd, F_SETLEASE, F_RDLCK) == 0;
    s->stamp.has_writer = !is_granted && errno == EAGAIN;
    s->lease_works = is_granted || s->stamp.has_writer;
    if (is_granted)
        fcntl(fd, F_SETLEASE, F_UNLCK);
}

/* Reads the stamp before trying the lease. Any write that the stamp shows then has a writer that
 * the lease finds, or a close event that is already queued. */
static bool read_state(file_state *s, const record *r, const char *path, int fd)
{
    int own = fd < 0 && r->is_local ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY) : -1;
    bool lacks_descriptor = fd < 0 && r->is_local && own < 0 && errno != EACCES;
    fd = fd < 0 ? own : fd;
    struct stat info;
    bool is_found = !lacks_descriptor && (fd < 0 ? stat(path, &info) : fstat(fd, &info)) == 0 &&
                    info.st_ino == r->stamp.inode && info.st_dev == r->stamp.device;
    if (is_found) {
        *s = (file_state){td_stamp_of(&info),
                          own >= 0 || access(path, R_OK) == 0 || errno != EACCES, false};
        if (fd >= 0 && r->is_local)
            try_lease(s, fd);
    }
    if (own >= 0)
        close(own);
    return is_found;
}

/* Brings the record up to date. If that fails, errno says why, and the file counts as written to.
 * `saw_writer` is given for a new record, which has had no events of its own. */
static bool refresh(record *r, const char *path, int fd, td_saw_writer_fn *saw_writer,
                    void *context)
{
    lock_table(!saw_writer);
    bool was_watched = r->watch >= 0, may_watch = table.watches_left > 0;
    r->stamp.has_writer |= r->is_written; /* keeps readers off the old version meanwhile */
    r->is_written = false;
    pthread_mutex_unlock(&table.lock);
    if (!was_watched && fd < 0 && table.inotify >= 0)
        add_watch(r, path, may_watch);
    file_state s = {0};
    bool is_found = read_state(&s, r, path, fd);
    int errnum = errno;

    /* Without a lease, only events can show a writer. */
    bool was_left_open = !s.lease_works && saw_writer && saw_writer(context, path);
    lock_table(!s.lease_works);
    if (!is_found && !was_watched)
        drop_watch(r); /* the path may have led to another file */
    /* Without a watch its close would never be seen. If the file has had an event of its own, that
     * is more recent. */
    r->is_left_open |= was_left_open && r->watch >= 0 && !r->is_written;
    r->refreshed_in = table.scan;
    r->is_written |= !is_found;
    if (is_found) {
        struct timespec ctime = s.stamp.changed;
        bool is_explained = td_same_time(ctime, r->ctime) ||
                            (was_watched && (r->is_local || r->saw_attrib) && s.is_readable);
        if (s.lease_works)
            r->is_left_open &= s.stamp.has_writer; /* truncate(2) needs no open file */
        s.stamp.has_writer |= r->is_left_open;

        if (is_explained && td_stamp_alike(&s.stamp, &r->stamp) && !r->stamp.has_writer)
            s.stamp.changed = r->stamp.changed;
        else if (!s.stamp.has_writer && td_same_time(ctime, r->settled_ctime))
            clock_gettime(CLOCK_REALTIME, &s.stamp.changed);
        if (!s.stamp.has_writer)
            r->settled_ctime = ctime;
        r->stamp = s.stamp;
        r->ctime = ctime;
        r->saw_attrib = false;
    }
    pthread_mutex_unlock(&table.lock);
    errno = errnum;
    return is_found;
}

/* ---- Scans ---- */

void td_versions_begin_scan(void)
{
    uint64_t now = td_now_ms();
    pthread_mutex_lock(&table.refreshing);
    lock_table(true);
    for (record *r = LIST_FIRST(&table.all), *next; r; r = next) {
        next = LIST_NEXT(r, link);
        if (r->listed_in == table.scan)
            r->used_ms = now;
        else if (now - r->used_ms > KEEP_UNUSED_MS)
            drop(r);
    }
    table.scan++;
    pthread_mutex_unlock(&table.lock);
    pthread_mutex_unlock(&table.refreshing);
}

/* A writer can leave without an event, so a file that has one is refreshed in each scan. */
static bool needs_refresh(const record *r, const td_stamp *now)
{
    bool could_be_watched = r->watch < 0 && table.inotify >= 0 && table.watches_left;
    return r->is_written || !td_stamp_alike(now, &r->stamp) ||
           !td_same_time(now->changed, r->ctime) ||
           ((r->stamp.has_writer || could_be_watched) && r->refreshed_in != table.scan);
}

bool td_version_correct(td_stamp *stamp, const char *path)
{
    pthread_mutex_lock(&table.refreshing);
    pthread_mutex_lock(&table.lock);
    record *r = find(stamp);
    bool is_stale = r && needs_refresh(r, stamp), is_deleted = r && r->is_deleted;
    pthread_mutex_unlock(&table.lock);

    errno = 0;
    bool is_known = r && !is_deleted && (!is_stale || refresh(r, path, -1, NULL, NULL));
    bool is_exhausted = !is_known && (errno == EMFILE || errno == ENFILE || errno == ENOMEM);
    pthread_mutex_lock(&table.lock);
    if (is_known)
        *stamp = r->stamp;
    else if (r && !is_exhausted)
        drop(r);
    pthread_mutex_unlock(&table.lock);
    pthread_mutex_unlock(&table.refreshing);
    return !is_exhausted;
}

static record *add(const td_stamp *stamp, const char *path)
{
    record *r = malloc(sizeof *r);
    if (!r)
        return NULL;
    *r = (record){.stamp = *stamp,
                  .ctime = stamp->changed,
                  .watch = -1,
                  .is_local = is_on_local_file_system(path, stamp->device),
                  .used_ms = td_now_ms()};
    pthread_mutex_lock(&table.lock);
    bool is_added = tsearch(r, &table.by_inode, inode_order);
    if (is_added)
        LIST_INSERT_HEAD(&table.all, r, link);
    pthread_mutex_unlock(&table.lock);
    if (is_added)
        return r;
    free(r);
    return NULL;
}

td_status td_version_track(td_stamp *stamp, const char *path, td_saw_writer_fn *saw_writer,
                           void *context, td_error *err)
{
    pthread_mutex_lock(&table.refreshing);
    record *r = find(stamp); /* only a holder of `refreshing` changes that tree */
    if (!r && (r = add(stamp, path)))
        refresh(r, path, -1, saw_writer, context);
    pthread_mutex_lock(&table.lock);
    if (r) {
        r->listed_in = table.scan;
        stamp->has_writer |= r->stamp.has_writer;
    }
    pthread_mutex_unlock(&table.lock);
    pthread_mutex_unlock(&table.refreshing);
    return r ? TD_OK : td_fail_memory(err);
}

bool td_version_keep(const td_stamp *indexed)
{
    pthread_mutex_lock(&table.lock);
    record *r = find(indexed);
    bool is_current = r && r->watch >= 0 && !r->is_written && td_stamp_equal(indexed, &r->stamp);
    if (r)
        r->listed_in = table.scan;
    pthread_mutex_unlock(&table.lock);
    return is_current;
}

bool td_version_is_tracked(const td_stamp *stamp)
{
    pthread_mutex_lock(&table.lock);
    bool is_tracked = find(stamp);
    pthread_mutex_unlock(&table.lock);
    return is_tracked;
}

/* ---- Readers ---- */

/* Needs `lock`. */
static td_version_match compare(const td_stamp *indexed, const td_stamp *now, record *r)
{
    if (!r)
        return td_stamp_equal(indexed, now) ? TD_SAME_VERSION : TD_UNEXPLAINED_CTIME;
    if (r->listed_in != table.scan)
        r->used_ms = td_now_ms();
    if (r->is_written)
        return TD_OTHER_VERSION;
    if (!td_stamp_equal(indexed, &r->stamp))
        return r->watch >= 0 && r->is_local ? TD_OTHER_VERSION : TD_UNEXPLAINED_CTIME;
    return td_same_time(now->changed, r->ctime) ? TD_SAME_VERSION : TD_UNEXPLAINED_CTIME;
}

td_version_match td_version_compare(const td_stamp *indexed, const td_stamp *now, const char *path,
                                    int fd, bool reads_events)
{
    if (!td_stamp_alike(indexed, now))
        return TD_OTHER_VERSION;
    lock_table(reads_events);
    record *r = find(now);
    td_version_match match = compare(indexed, now, r);
    bool may_be_explained =
        match == TD_UNEXPLAINED_CTIME && r && r->watch >= 0 && td_stamp_equal(indexed, &r->stamp);
    pthread_mutex_unlock(&table.lock);
    if (!may_be_explained)
        return match;

    pthread_mutex_lock(&table.refreshing);
    if ((r = find(now))) {
        if (!td_same_time(now->changed, r->ctime)) /* unless another reader just did */
            refresh(r, path, fd, NULL, NULL);
        pthread_mutex_lock(&table.lock);
        match = compare(indexed, &(td_stamp){.changed = r->ctime}, r);
        pthread_mutex_unlock(&table.lock);
    }
    pthread_mutex_unlock(&table.refreshing);
    return match;
}
