/* Finds the Python files that loading a model with trust_remote_code imports. */
#pragma once

#include "core/catalog/folder.h"

/* `files` holds the folder's side files, as td_dirent. This appends the modules that their configs
 * name, and all that those and the side files import by relative names. TD_IO_ERROR: one
 * of them cannot be read, so the list may be incomplete. */
td_status td_find_remote_code(td_buffer *files, td_folder *folder, td_error *err);
