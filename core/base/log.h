/* Writes lines to standard error. Control characters are escaped, so a file name cannot forge a
 * line. Under the systemd journal, a line starts with its priority and not with "tensord:". */
#pragma once

#include <syslog.h>

#include "core/base/error.h"

TD_PRINTF(2, 3) void td_log_at(int priority, const char *format, ...);

#define td_log(...) td_log_at(LOG_INFO, __VA_ARGS__)
#define td_log_warning(...) td_log_at(LOG_WARNING, __VA_ARGS__)
#define td_log_error(...) td_log_at(LOG_ERR, __VA_ARGS__)
