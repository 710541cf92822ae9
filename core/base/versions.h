/* Tells the versions of a model's files apart, where timestamps alone are wrong: chmod and ln
 * change the ctime but not the content, and a write through a memory mapping may change the content
 * but no timestamp.
 *
 * Every change of content needs a writer. While it has the file open, we are refused a read lease.
 * When it closes the file, inotify reports that. So on a watched file, a new ctime with neither
 * sign keeps the version, and a writer's close makes a new version.
 *
 * There is one record for each inode, in the whole process. Any thread may call these. */
#pragma once

#include "core/base/error.h"
#include "core/base/stamp.h"

/* ---- For the thread that watches ---- */

/* Starts inotify. Returns a descriptor to poll before td_versions_read_events, or -1. A thread that
 * reads an event which needs a scan signals the eventfd `wake`. Without this call, only leases find
 * writers. */
int td_versions_watch(int wake);
/* Returns a count that grows whenever a tracked file is first written to, moved, unlinked or has
 * its attributes changed. */
uint64_t td_versions_read_events(void);
/* Forgets everything. */
void td_versions_close(void);

/* ---- For scans ---- */

/* Also drops the records of files that are no longer served. */
void td_versions_begin_scan(void);
/* Corrects a stamp that stat has just given, if the file has a record. False when memory or
 * descriptors run out. */
bool td_version_correct(td_stamp *stamp, const char *path);

/* Whether a write without a close was seen before the file had a record. */
typedef bool td_saw_writer_fn(void *context, const char *path);

/* Makes or keeps the file's record, and sets stamp->has_writer. */
td_status td_version_track(td_stamp *stamp, const char *path, td_saw_writer_fn *saw_writer,
                           void *context, td_error *err);

/* Keeps the record without a system call. False if the file needs to be scanned again. */
bool td_version_keep(const td_stamp *indexed);
bool td_version_is_tracked(const td_stamp *stamp);

/* ---- For readers ---- */

typedef enum td_version_match {
    TD_SAME_VERSION,
    TD_OTHER_VERSION,
    TD_UNEXPLAINED_CTIME, /* nothing else differs, and a write might have gone unseen */
} td_version_match;

/* `now` is what stat has just given for the path, or for `fd` unless that is -1. Without
 * `reads_events`, the result holds for the moment at which they were last read. */
td_version_match td_version_compare(const td_stamp *indexed, const td_stamp *now, const char *path,
                                    int fd, bool reads_events);
