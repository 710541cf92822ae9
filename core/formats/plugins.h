/* Importer plugins. Start-up reads only their manifests; a plugin's code is loaded for the first
 * file that matches. Like the loaded code itself, the list belongs to the process. */
#pragma once

#include "core/formats/cursor.h"

/* Reads each *.json in the directory. Call it before any thread starts. A bad manifest is logged
 * and listed; only an unreadable directory fails, with TD_BAD_SETTING. */
td_status td_plugins_add_directory(const char *directory, td_error *err);

typedef enum td_plugin_match { TD_BY_SIGNATURE = 1 << 0, TD_BY_EXTENSION = 1 << 1 } td_plugin_match;

/* Sets *importer to that of the first plugin that matches in every way in `ways`, if there is one.
 * Fails, with *importer naming the format, when that plugin cannot be used. */
td_status td_plugins_find(const td_importer **importer, const td_cursor *in, unsigned ways,
                          td_error *err);

typedef struct td_plugin_state {
    const char *manifest;
    const char *format; /* NULL if the manifest is bad */
    bool loaded;
    const char *error; /* or NULL */
} td_plugin_state;

/* False past the last one. */
bool td_plugins_state(td_plugin_state *state, size_t index);
