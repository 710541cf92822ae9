#include "server/commands/blob.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/util.h"
#include "server/commands/disk.h"

enum {
    CHUNK_BYTES = 1 << 20,
    MAX_GIT_BYTES = 10 << 20,
    BINARY_TEST_BYTES = 8000, /* git calls a file binary if these hold a NUL */
    SHA1_BYTES = 20,
};

typedef struct pass {
    const td_file *file;
    const td_work *work;
    const char *target; /* that gets a copy; or NULL */
    int in, out;
    uint8_t *chunk;
    td_hash hash;
    size_t digest_bytes;
} pass;

static void begin_hash(pass *p, size_t chunk_length)
{
    uint64_t size = p->file->stamp.size;
    bool is_lfs =
        size > MAX_GIT_BYTES || memchr(p->chunk, '\0', td_min(chunk_length, BINARY_TEST_BYTES));
    p->hash = is_lfs ? td_hash_begin() : td_hash_begin_sha1();
    p->digest_bytes = is_lfs ? TD_HASH_BYTES : SHA1_BYTES;
    char header[32];
    if (!is_lfs)
        td_hash_bytes(&p->hash, header,
                      (size_t)snprintf(header, sizeof header, "blob %ju", (uintmax_t)size) + 1);
}

static td_status read_chunks(pass *p, td_error *err)
{
    uint64_t at = 0;
    do {
        size_t length = td_min(p->file->stamp.size - at, CHUNK_BYTES);
        TD_TRY(td_check_cancelled(&p->work->cancel, err));
        TD_TRY(td_file_read(p->chunk, p->file, p->in, at, length, err));
        if (!at)
            begin_hash(p, length);
        td_hash_bytes(&p->hash, p->chunk, length);
        if (p->target && !td_write_all(p->out, p->chunk, length))
            return td_fail_errno(err, errno, "cannot write %s", p->target);
        p->work->progress(p->work->cancel.caller, length);
        at += length;
    } while (at < p->file->stamp.size);
    return td_file_check_unwritten(p->file, p->in, err);
}

static td_status run_pass(char name[TD_BLOB_DIGITS + 1], pass p, td_error *err)
{
    TD_TRY(td_file_open(&p.in, p.file, err));
    p.chunk = malloc(CHUNK_BYTES);
    td_status status = p.chunk ? read_chunks(&p, err) : td_fail_memory(err);
    free(p.chunk);
    close(p.in);

    uint8_t digest[TD_HASH_BYTES];
    p.hash.failed |= status != TD_OK;
    if (td_hash_end(digest, &p.hash, &(td_error){0}) != TD_OK)
        return status == TD_OK ? td_fail_memory(err) : status;
    td_hex_encode(name, digest, p.digest_bytes);
    return TD_OK;
}

td_status td_blob_find_name(td_blob *blob, const td_work *work, td_error *err)
{
    return run_pass(blob->name, (pass){blob->source, .work = work}, err);
}

td_status td_blob_copy(const td_blob *blob, const char *target, const td_work *work, td_error *err)
{
    int fd = open(target, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);
    if (fd < 0)
        return td_fail_errno(err, errno, "cannot write %s", target);
    char name[TD_BLOB_DIGITS + 1];
    td_status status = run_pass(name, (pass){blob->source, work, target, .out = fd}, err);
    if (status == TD_OK && strcmp(name, blob->name) != 0)
        status = td_fail(err, TD_STALE_FILE, "%s gave other bytes when it was read again",
                         blob->source->name);
    if (status == TD_OK && fsync(fd) != 0)
        status = td_fail_errno(err, errno, "cannot write %s", target);
    if (close(fd) != 0 && status == TD_OK)
        status = td_fail_errno(err, errno, "cannot write %s", target);
    return status;
}

td_status td_blob_verify(td_blob_state *state, const td_blob *blob, const char *stored,
                         const td_work *work, td_error *err)
{
    struct stat info;
    *state = TD_BLOB_ABSENT;
    if (stat(stored, &info) != 0)
        return errno == ENOENT ? TD_OK : td_fail_errno(err, errno, "cannot read %s", stored);
    *state = TD_BLOB_DAMAGED;
    td_file file = {stored, stored, td_stamp_of(&info)};
    if (!S_ISREG(info.st_mode) || file.stamp.size != blob->source->stamp.size)
        return TD_OK;
    char name[TD_BLOB_DIGITS + 1];
    TD_TRY(run_pass(name, (pass){&file, .work = work}, err));
    if (strcmp(name, blob->name) == 0)
        *state = TD_BLOB_SOUND;
    return TD_OK;
}
