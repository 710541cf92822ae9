/* Errors are values: a code and a sentence, made where the cause is known. The caller owns them. */
#pragma once

#include "core/include/tensord_plugin.h"

/* The codes that importers never return; theirs are in tensord_plugin.h. */
enum {
    TD_INVALID_PARAMETER = TD_IO_ERROR + 1,
    TD_UNKNOWN_PARAMETER,
    TD_BAD_REQUEST,
    TD_UNAUTHORIZED,
    TD_FORBIDDEN,
    TD_FORBIDDEN_HOST,
    TD_ROUTE_NOT_FOUND,
    TD_MODEL_NOT_FOUND,
    TD_TENSOR_NOT_FOUND,
    TD_FILE_NOT_FOUND,
    TD_KEY_NOT_FOUND,
    TD_METHOD_NOT_ALLOWED,
    TD_AMBIGUOUS_ALIAS,
    TD_MODEL_CHANGED, /* a revision is gone, or the next one is still being written */
    TD_STALE_FILE,    /* a file changed since it was indexed; a rescan may fix it */
    TD_PRECONDITION_FAILED,
    TD_BODY_TOO_LARGE,
    TD_RANGE_NOT_SATISFIABLE,
    TD_OUT_OF_BOUNDS,
    TD_UNEVEN_SHARD,
    TD_CANNOT_SPLIT,
    TD_RESULT_TOO_LARGE,
    TD_UNSUPPORTED_CONVERSION,
    TD_UNSUPPORTED_ARCHITECTURE,
    TD_CANNOT_MERGE,
    TD_NEEDS_SCALES,
    TD_DTYPE_REQUIRED,
    TD_EXPECTATION_FAILED,
    TD_DEVICE_UNAVAILABLE,
    TD_NOT_READY,
    TD_OVERLOADED,
    TD_BAD_SETTING,
    TD_STATUS_COUNT
};

struct td_error {
    td_status code;
    char message[1024];
};

/* Puts "<context>: " before the message, and returns the code. */
TD_PRINTF(2, 3) td_status td_error_context(td_error *err, const char *format, ...);

/* Fails with "<what>: <errno's text>". The code is TD_NO_MEMORY if memory or file descriptors ran
 * out, and otherwise TD_IO_ERROR. */
TD_PRINTF(3, 4) td_status td_fail_errno(td_error *err, int errnum, const char *format, ...);

static inline td_status td_fail_memory(td_error *err)
{
    *err = (td_error){TD_NO_MEMORY, "out of memory; try again"};
    return TD_NO_MEMORY;
}

/* Long work calls this now and then, and stops if it fails. A zeroed one never fails. */
typedef struct td_cancel {
    td_status (*check)(void *caller, td_error *err);
    void *caller;
} td_cancel;

static inline td_status td_check_cancelled(const td_cancel *cancel, td_error *err)
{
    return cancel->check ? cancel->check(cancel->caller, err) : TD_OK;
}
