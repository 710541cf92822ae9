/* The syntax of the config file: INI, as editors on any system save it. */
#pragma once

#include "core/base/text.h"

/* The key is in lower case with '-' for '_'. The value has no quotes or comment. */
typedef td_status td_ini_fn(void *context, unsigned line, const char *key, td_text value,
                            td_error *err);

/* Fails with TD_BAD_SETTING, and with "path:line" in front of the message. */
td_status td_ini_read(const char *path, td_ini_fn *apply, void *context, td_error *err);
