#include "core/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static void set_message(td_error *err, const char *format, va_list args, const char *cause)
{
    char message[sizeof err->message]; /* an argument may point into the old message */
    int length = vsnprintf(message, sizeof message, format, args);
    if (cause && length >= 0 && (size_t)length < sizeof message)
        snprintf(message + length, sizeof message - (size_t)length, ": %s", cause);
    memcpy(err->message, message, strlen(message) + 1);
}

td_status td_fail(td_error *err, td_status code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    set_message(err, format, args, NULL);
    va_end(args);
    return err->code = code;
}

td_status td_error_context(td_error *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    set_message(err, format, args, err->message);
    va_end(args);
    return err->code;
}

td_status td_fail_errno(td_error *err, int errnum, const char *format, ...)
{
    char text[128];
    va_list args;
    va_start(args, format);
    set_message(err, format, args, strerror_r(errnum, text, sizeof text));
    va_end(args);
    bool is_exhausted = errnum == ENOMEM || errnum == EMFILE || errnum == ENFILE;
    return err->code = is_exhausted ? TD_NO_MEMORY : TD_IO_ERROR;
}
