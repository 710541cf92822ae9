/* The subcommands. Each returns the program's exit status. */
#pragma once

#include "config/settings.h"
#include "core/catalog/roots.h"
#include "core/model/model.h"
#include "core/view/view.h"

enum { TD_EXIT_DONE, TD_EXIT_FAILED, TD_EXIT_USAGE };

int td_serve(const td_config *config);
int td_inspect(const td_config *config);
int td_compatible(const td_config *config);
int td_check_command(const td_config *config);
int td_convert_command(const td_config *config);
int td_publish(const td_config *config);
int td_check_config(const td_config *config);

/* Logs a failure, and gives the exit status for it. */
int td_exit_status(td_status status, const td_error *err);
/* Writes the text to standard output, at once. */
td_status td_print(const td_buffer *text, td_error *err);
void td_log_warnings(const td_model *model);

/* Takes ownership of `gpu`, which may be NULL. The engine must begin zeroed, and must be stopped
 * even after a failure. */
td_status td_engine_start(td_engine *engine, const td_config *config, td_accelerator *gpu,
                          td_error *err);
void td_engine_stop(td_engine *engine);

/* Applies the settings for finding models: directories, link targets and plugins. */
td_status td_prepare_scan(td_roots *roots, const td_config *config, td_error *err);
/* For commands that open models one at a time. Load the plugins first. Each path then gives a new
 * reference to its only model, or else to its main weights. That model may be broken. */
td_status td_load_plugins(const td_config *config, td_error *err);
td_status td_open_model(td_model **model, const td_config *config, const char *path, td_error *err);
