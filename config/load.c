/* Applies the settings table to the command line, the environment, the config file and defaults. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "config/ini.h"
#include "config/settings.h"
#include "config/small_file.h"
#include "core/base/file.h"
#include "core/base/nearest.h"

enum { MAX_SETTINGS = 128 };

/* A later one overrides an earlier one. They are applied from the last to the first. */
typedef enum precedence {
    UNSET,
    BY_PRESET,
    BY_CREDENTIAL,
    BY_FILE,
    BY_VARIABLE,
    BY_FLAG
} precedence;

typedef struct loader {
    td_config *config;
    td_config overridden; /* overridden values are still parsed, into this */
    td_command command;
    precedence precedences[MAX_SETTINGS];
    unsigned lines[MAX_SETTINGS]; /* where the file set each */
} loader;

void td_setting_variable(char variable[TD_VARIABLE_BYTES], const td_setting *setting)
{
    snprintf(variable, TD_VARIABLE_BYTES, "TENSORD_%s", setting->name);
    for (char *c = variable; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
}

static void *field_of(td_config *config, const td_setting *setting)
{
    return (char *)config + setting->field;
}

static td_status apply(loader *l, const td_setting *setting, td_text value, precedence by,
                       const char *source, td_error *err)
{
    precedence *best = &l->precedences[setting - td_settings];
    td_config *config = by < *best ? &l->overridden : l->config;
    *best = by < *best ? *best : by;

    td_choice choice = {setting, td_arena_text(&config->arena, value.data, value.length),
                        td_arena_text(&config->arena, value.data, value.length), source};
    if (!choice.text || !choice.parsed || !source)
        return td_fail_memory(err);
    if (by != BY_PRESET)
        td_buffer_append(&config->choices, &choice, sizeof choice);
    TD_TRY(td_buffer_check(&config->choices, err));
    if (setting->parse(field_of(config, setting), setting, choice.parsed, err) != TD_OK)
        return td_error_context(err, "%s", by == BY_FILE || !source[0] ? setting->name : source);
    return TD_OK;
}

static const td_setting *find(const loader *l, td_text name, precedence by, td_error *err)
{
    td_nearest nearest = {.wanted = name, .max_count = 1};
    for (const td_setting *setting = td_settings; setting->name; setting++) {
        if (by == BY_FILE ? !td_setting_has_key(setting) : !(setting->commands & l->command))
            continue;
        if (td_text_is(name, setting->name))
            return setting;
        td_nearest_offer(&nearest, td_text_of(setting->name));
    }
    if (by == BY_FILE)
        err->code =
            td_fail(err, TD_BAD_SETTING, "there is no key '%.*s'%s", TD_SHOW(name),
                    nearest.count ? td_nearest_hint(&nearest) : "; `man tensord` lists the keys");
    else if (nearest.count)
        err->code =
            td_fail(err, TD_BAD_SETTING, "there is no option --%.*s here; did you mean --%.*s?",
                    TD_SHOW(name), TD_SHOW(nearest.names[0]));
    else
        err->code = td_fail(err, TD_BAD_SETTING,
                            "there is no option --%.*s here; --help lists them", TD_SHOW(name));
    return NULL;
}

/* Applies argv[*at], and steps over its value if that is the next argument. */
static td_status apply_flag(loader *l, int argc, char **argv, int *at, td_error *err)
{
    const char *flag = strcmp(argv[*at], "-h") == 0 ? "help" : argv[*at] + strspn(argv[*at], "-");
    td_text name, value = td_text_of(flag);
    td_text_next(&name, &value, '=');
    const td_setting *setting = find(l, name, BY_FLAG, err);
    if (!setting)
        return TD_BAD_SETTING;
    if (!value.data && setting->value && *at + 1 == argc)
        return td_fail(err, TD_BAD_SETTING, "--%s needs a value: %s", setting->name,
                       setting->value);
    if (!value.data)
        value = td_text_of(setting->value ? argv[++*at] : "true");
    return apply(l, setting, value, BY_FLAG,
                 td_arena_printf(&l->config->arena, "--%s", setting->name), err);
}

static td_status apply_arguments(loader *l, int argc, char **argv, td_error *err)
{
    bool flags_ended = false;
    for (int at = 0; at < argc; at++) {
        if (flags_ended || argv[at][0] != '-')
            TD_TRY(apply(l, td_settings, td_text_of(argv[at]), BY_FLAG, "", err));
        else if (strcmp(argv[at], "--") == 0)
            flags_ended = true;
        else
            TD_TRY(apply_flag(l, argc, argv, &at, err));
    }
    return TD_OK;
}

static td_status apply_variable(loader *l, const td_setting *setting, td_error *err)
{
    char variable[TD_VARIABLE_BYTES];
    td_setting_variable(variable, setting);
    const char *value = getenv(variable);
    if (!value || setting->flag_only || !(setting->commands & l->command))
        return TD_OK;
    const char *source = td_arena_printf(&l->config->arena, "%s", variable);
    const char *separator = setting->has_colons ? "," : setting->is_list ? ":" : "";
    for (td_text item, rest = td_text_of(value); td_text_next(&item, &rest, *separator);)
        if (item.length)
            TD_TRY(apply(l, setting, td_text_trim(item), BY_VARIABLE, source, err));
    return TD_OK;
}

/* A path in the config file starts from that file's directory, whatever the daemon's is. */
static const char *anchor(td_config *config, const char *path)
{
    const char *home = getenv("HOME");
    if (home && (strcmp(path, "~") == 0 || td_starts_with(path, "~/")))
        return td_arena_printf(&config->arena, "%s%s", home, path + 1);
    if (!path[0] || path[0] == '/' || strcmp(path, "-") == 0)
        return path;
    int length = (int)(td_base_name(config->file) - config->file);
    return td_arena_printf(&config->arena, "%.*s%s", length, config->file, path);
}

static const char *anchor_value(td_config *config, const td_setting *setting, const char *value)
{
    if (!setting->value || !(strstr(setting->value, "FILE") || strstr(setting->value, "DIR")))
        return value;
    const char *whole = anchor(config, value), *equals = strchr(value, '=');
    if (!whole || !equals || !strstr(setting->value, "NAME=") || strchr("/.~", value[0]) ||
        access(whole, F_OK) == 0)
        return whole;
    td_text name = td_text_trim((td_text){value, (size_t)(equals - value)});
    const char *path = anchor(config, equals + 1 + strspn(equals + 1, " \t"));
    return path ? td_arena_printf(&config->arena, "%.*s=%s", (int)name.length, name.data, path)
                : NULL;
}

static td_status apply_key(void *context, unsigned line, const char *key, td_text value,
                           td_error *err)
{
    loader *l = context;
    td_config *config = l->config;
    const td_setting *setting = find(l, td_text_of(key), BY_FILE, err);
    if (!setting)
        return TD_BAD_SETTING;
    unsigned *first = &l->lines[setting - td_settings];
    if (*first && !setting->is_list)
        return td_fail(err, TD_BAD_SETTING, "%s is also set on line %u; keep one", key, *first);
    *first = line;
    const char *text = td_arena_text(&config->arena, value.data, value.length);
    if (!text || !(text = anchor_value(config, setting, text)))
        return td_fail_memory(err);
    return apply(l, setting, td_text_of(text), BY_FILE,
                 td_arena_printf(&config->arena, "%s:%u: %s", config->file, line, key), err);
}

/* A blank credential counts as absent, so that a unit can give one as a fallback. */
static td_status apply_credential(loader *l, const td_setting *setting, td_error *err)
{
    const char *directory = getenv("CREDENTIALS_DIRECTORY");
    if (!directory || !setting->credential || !(setting->commands & l->command))
        return TD_OK;
    const char *path = td_arena_printf(&l->config->arena, "%s/%s", directory, setting->credential);
    if (!path)
        return td_fail_memory(err);
    td_buffer text = {0};
    if (access(path, F_OK) == 0)
        TD_TRY(td_read_small_file(&text, path, err));
    bool blank = !td_text_trim(td_text_in(&text)).length;
    td_wipe_text(&text);
    return blank ? TD_OK : apply(l, setting, td_text_of(path), BY_CREDENTIAL, "credential", err);
}

static td_status apply_sources(loader *l, const char *file, td_error *err)
{
    td_config *config = l->config;
    TD_TRY(apply_arguments(l, config->argc, config->argv, err));
    for (const td_setting *setting = td_settings; setting->name; setting++)
        TD_TRY(apply_variable(l, setting, err));
    if (!config->file)
        config->file = file;
    if (config->file && !config->help)
        TD_TRY(td_ini_read(config->file, apply_key, l, err));
    for (const td_setting *setting = td_settings; setting->name; setting++) {
        TD_TRY(apply_credential(l, setting, err));
        if (setting->preset)
            TD_TRY(apply(l, setting, td_text_of(setting->preset), BY_PRESET, "default", err));
    }
    return TD_OK;
}

td_status td_config_load(td_config *config, td_command command, int argc, char **argv,
                         const char *file, td_error *err)
{
    *config = (td_config){.argc = argc, .argv = argv};
    loader l = {.config = config, .command = command};
    td_status status = apply_sources(&l, file, err);
    td_config_free(&l.overridden);
    return status;
}

void td_config_free(td_config *config)
{
    for (const td_setting *setting = td_settings; setting->name; setting++)
        if (setting->is_list)
            td_buffer_free(field_of(config, setting));
    td_buffer_free(&config->choices);
    td_arena_free(&config->arena);
}

/* ---- Where the values of a loaded config came from ---- */

/* The setting's first choice from *at on, or NULL. Steps past it. */
static const td_choice *next_choice(const td_config *config, const td_setting *setting, size_t *at)
{
    while (*at < TD_ITEM_COUNT(&config->choices, td_choice)) {
        const td_choice *choice = &TD_ITEMS(&config->choices, td_choice)[(*at)++];
        if (choice->setting == setting)
            return choice;
    }
    return NULL;
}

bool td_config_agrees(const td_config *a, const td_config *b, const td_setting *setting)
{
    for (size_t in_a = 0, in_b = 0;;) {
        const td_choice *x = next_choice(a, setting, &in_a), *y = next_choice(b, setting, &in_b);
        if (!x || !y)
            return x == y;
        if (strcmp(x->text, y->text) != 0)
            return false;
    }
}

td_status td_config_blame(const td_config *config, const char *text, td_error *err)
{
    err->code = TD_BAD_SETTING;
    for (size_t i = 0; i < TD_ITEM_COUNT(&config->choices, td_choice); i++) {
        const td_choice *choice = &TD_ITEMS(&config->choices, td_choice)[i];
        if (choice->parsed == text && choice->source[0])
            return td_error_context(err, "%s", choice->source);
    }
    return err->code;
}
