#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/catalog/scan.h"

enum { CACHE_BYTES = 64 * 1024 };

void fuzz_fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
    abort();
}

const td_engine *fuzz_engine(void)
{
    static td_engine engine;
    td_error err;
    if (!engine.pool)
        REQUIRE(td_pool_new(&engine.pool, 1, ~0u, NULL, &err) == TD_OK &&
                td_cache_new(&engine.staging, CACHE_BYTES, &err) == TD_OK &&
                td_cache_new(&engine.plans, CACHE_BYTES, &err) == TD_OK);
    return &engine;
}

const td_snapshot *fuzz_catalog(void)
{
    static td_roots roots;
    static td_snapshot *snapshot;
    td_error err;
    if (!snapshot)
        REQUIRE(td_roots_add(&roots, FUZZ_MODELS, &err) == TD_OK &&
                td_scan_roots(&snapshot, &(td_scan_options){.roots = &roots}, &err) == TD_OK);
    REQUIRE(snapshot->model_count && !snapshot->broken_count);
    return snapshot;
}

td_file fuzz_file(const void *bytes, size_t size)
{
    static int fd = -1;
    static char path[32];
    struct stat info;
    if (fd >= 0)
        close(fd);
    fd = memfd_create("input", 0);
    REQUIRE(fd >= 0 && write(fd, bytes, size) == (ssize_t)size && fstat(fd, &info) == 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return (td_file){"input", path, td_stamp_of(&info)};
}

char *fuzz_text(td_arena *arena, const uint8_t *data, size_t size)
{
    char *text = td_arena_text(arena, (const char *)data, size);
    REQUIRE(text);
    return text;
}

void fuzz_require_refusal(td_status status, const td_error *err)
{
    REQUIRE(status == err->code && status < TD_STATUS_COUNT && err->message[0]);
    REQUIRE(status != TD_NO_MEMORY && status != TD_IO_ERROR && status != TD_STALE_FILE &&
            status != TD_INVALID_MODEL);
}
