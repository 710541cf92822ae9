/* The tables of commands and settings. One row yields a flag, a TENSORD_* variable, a key of the
 * config file, a default, and its entries in --help and the reference. */
#pragma once

#include "core/base/arena.h"
#include "core/base/buffer.h"
#include "core/pool/pool.h"

typedef enum td_command {
    TD_SERVE = 1 << 0,
    TD_INSPECT = 1 << 1,
    TD_COMPATIBLE = 1 << 2,
    TD_CHECK = 1 << 3,
    TD_CONVERT = 1 << 4,
    TD_CHECK_CONFIG = 1 << 5,
    TD_PUBLISH = 1 << 6,
} td_command;

typedef struct td_command_info {
    const char *name, *arguments;
    td_command id, settings_of; /* it accepts the settings of that command */
    const char *help;
} td_command_info;

/* Ends with a NULL name. */
extern const td_command_info td_commands[];

/* A value of --compute-dtype-for. */
typedef struct td_dtype_rule {
    const char *glob;
    td_dtype dtype;
} td_dtype_rule;

typedef struct td_device_choice {
    td_device device;
    int ordinal; /* of the CUDA device */
} td_device_choice;

typedef struct td_setting td_setting;

/* A value that the user set, and that is in force. */
typedef struct td_choice {
    const td_setting *setting;
    const char *text;
    const char *parsed; /* a copy for the parser, which a field may point into */
    const char *source; /* "--workers", "TENSORD_WORKERS", "a.ini:7: workers"; "" for an argument */
} td_choice;

typedef struct td_config {
    td_buffer dirs, allow_links_to, plugin_dirs, cors_origins; /* const char * */
    td_buffer compute_dtype_for;                               /* td_dtype_rule */
    const char *file, *listen, *token_file, *tls_cert, *tls_key, *access_log;
    const char *family, *dtype, *match, *shard, *plan, *strip_prefix, *names;
    td_buffer splits, loras, lora_scales, tags; /* const char * */
    bool allow_nonfinite;
    td_device_choice device;
    td_dtype compute_dtype; /* TD_DTYPE_UNKNOWN: it follows the device */
    unsigned isa_mask;
    uint64_t workers, rescan_interval, staging_cache, stats_cache, cuda_memory;
    uint64_t max_connections, max_conversions, max_queue, buffer_memory, max_body;
    uint64_t queue_timeout, idle_timeout, request_timeout, shutdown_timeout;
    bool demo, allow_anonymous, portable_etags, watch, sendfile, json_access_log, json, force, help;

    td_buffer choices; /* td_choice */
    int argc;          /* the command line that it came from, for a reload */
    char **argv;
    td_arena arena;
} td_config;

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
    bool is_list;           /* repeatable; in a variable, separated by ':' */
    bool has_colons;        /* a list that ',' separates instead */
    bool flag_only;         /* it has no variable and no key */
    bool not_in_file;       /* it has no key */
    bool reloads;           /* SIGHUP puts a new value in force */
    const char *credential; /* the systemd credential that is its default, if there is one */
    uint64_t min, max;
    const char *help;
};

/* Ends with a NULL name. The first row receives the arguments that are not flags. */
extern const td_setting td_settings[];

/* Each setting comes from the first of these that has it: flags, variables, the config file,
 * credentials, its default. `file` is read if no --config names one, and may be NULL. Fails with
 * TD_BAD_SETTING. The config must be freed either way. */
td_status td_config_load(td_config *config, td_command command, int argc, char **argv,
                         const char *file, td_error *err);
void td_config_free(td_config *config);

/* Turns an error into TD_BAD_SETTING, and prefixes where this value was set. */
td_status td_config_blame(const td_config *config, const char *text, td_error *err);
/* Whether the user gave the setting the same values in both. */
bool td_config_agrees(const td_config *a, const td_config *b, const td_setting *setting);

enum { TD_VARIABLE_BYTES = 64 };
void td_setting_variable(char variable[TD_VARIABLE_BYTES], const td_setting *setting);

static inline bool td_setting_has_key(const td_setting *setting)
{
    return setting->commands & TD_SERVE && !setting->flag_only && !setting->not_in_file;
}
