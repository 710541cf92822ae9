/* The settings table. One row yields a flag, a TENSORD_* variable, a default and a line of --help.
 */
#pragma once

#include <stdio.h>

#include "core/base/arena.h"
#include "core/base/buffer.h"
#include "core/pool/pool.h"

typedef enum td_command {
    TD_SERVE = 1 << 0,
    TD_INSPECT = 1 << 1,
    TD_COMPATIBLE = 1 << 2,
    TD_CHECK = 1 << 3,
    TD_CONVERT = 1 << 4,
} td_command;

/* A value of --compute-dtype-for. */
typedef struct td_dtype_rule {
    const char *glob;
    td_dtype dtype;
} td_dtype_rule;

typedef struct td_device_choice {
    td_device device;
    int ordinal; /* of the CUDA device */
} td_device_choice;

typedef struct td_config {
    td_buffer dirs, allow_links_to, plugin_dirs; /* const char * */
    td_buffer compute_dtype_for;                 /* td_dtype_rule */
    const char *listen, *token_file, *family;
    const char *dtype, *match, *shard, *plan;
    td_buffer splits; /* const char * */
    td_device_choice device;
    td_dtype compute_dtype; /* TD_DTYPE_UNKNOWN: it follows the device */
    unsigned isa_mask;
    uint64_t workers, rescan_interval, staging_cache, stats_cache, cuda_memory;
    uint64_t max_connections, idle_timeout, shutdown_timeout;
    bool demo, allow_anonymous, portable_etags, watch, json, force, help;
    td_arena arena;
} td_config;

typedef struct td_setting td_setting;

/* Parses `text` into the setting's field, or appends it to a list. */
typedef td_status td_parse_fn(void *field, const td_setting *setting, const char *text,
                              td_error *err);

struct td_setting {
    const char *name;
    const char *value; /* how --help shows its value; NULL for a switch */
    td_parse_fn *parse;
    size_t field;
    const char *preset; /* goes through the same parser as a user's value; NULL for none */
    unsigned commands;
    bool is_list;   /* repeatable; in a variable, separated by ':' */
    bool flag_only; /* it has no variable */
    uint64_t min, max;
    const char *help;
};

/* Ends with a NULL name. The first row takes the arguments that are not flags. */
extern const td_setting td_settings[];

/* Defaults, then variables, then flags. A list from a later source replaces an earlier one. Fails
 * with TD_BAD_SETTING. The config must be freed either way. */
td_status td_config_load(td_config *config, td_command command, int argc, char **argv,
                         td_error *err);
void td_config_free(td_config *config);

void td_settings_print_help(FILE *out, td_command command);
