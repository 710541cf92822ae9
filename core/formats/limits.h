/* Limits on model files. Each lies far above any real model. */
#pragma once

#include <inttypes.h>

#include "core/base/error.h"

enum {
    TD_MAX_HEADER_BYTES = 100 * 1000 * 1000, /* the limit of the safetensors format */
    TD_MAX_FIELD_BYTES = 64 << 20,           /* one string or blob within a header */
    TD_MAX_TENSORS = 1000 * 1000,            /* in one file */
    TD_MAX_NAME_BYTES = 4096,
    TD_MAX_NESTING = 64,
    TD_MAX_METADATA_KEYS = 100 * 1000,
    TD_MAX_METADATA_BYTES = 128 << 20, /* as JSON text */
    TD_MAX_FILES = 30 * 1000,          /* in one model */
};

#define TD_MAX_STAGED_BYTES (UINT64_C(64) << 30) /* of one tensor, once decoded */

/* Ends a message about a header that cannot be right. */
#define TD_CORRUPT "; the header is corrupt, so download or export the file again"

static inline td_status td_fail_limit(td_error *err, const char *what, uint64_t limit)
{
    return td_fail(err, TD_INVALID_MODEL,
                   "the file passes the limit of %" PRIu64 " %s; if it is not damaged, save it in "
                   "smaller parts",
                   limit, what);
}

static inline td_status td_fail_truncated(td_error *err, uint64_t found, uint64_t needed)
{
    return td_fail(err, TD_INVALID_MODEL,
                   "the file is truncated: it has %" PRIu64 " bytes and needs %" PRIu64
                   "; wait for the download to finish, or download it again",
                   found, needed);
}

static inline td_status td_fail_concatenated(td_error *err)
{
    return td_fail(err, TD_INVALID_MODEL,
                   "the file is several files concatenated, and none of them is the whole; keep "
                   "each in a file of its own");
}

static inline td_status td_fail_dcp(td_error *err)
{
    return td_fail(
        err, TD_INVALID_MODEL,
        "the file is one rank's part of a distributed checkpoint (DCP), and no model by "
        "itself; keep it in one folder with the other ranks' files, and name it in no index");
}
