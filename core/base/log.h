#pragma once

#include "core/base/error.h"

/* Writes one line to standard error. Control characters are escaped, so a name cannot forge one. */
TD_PRINTF(1, 2) void td_log(const char *format, ...);
