/* The short text files that settings name: the config file, tokens and keys. */
#pragma once

#include "core/base/buffer.h"

/* Pipes work too. On failure, which is TD_BAD_SETTING, the buffer is left empty. */
td_status td_read_small_file(td_buffer *text, const char *path, td_error *err);
/* The same, without any byte order mark. */
td_status td_read_small_text(td_buffer *text, const char *path, td_error *err);
/* Wipes the text, which may be a secret, and frees it. */
void td_wipe_text(td_buffer *text);
