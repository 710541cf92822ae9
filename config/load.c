/* Applies the settings table to defaults, the environment and the command line. */
#include <ctype.h>
#include <stdlib.h>

#include "config/settings.h"
#include "core/base/nearest.h"

enum { LONGEST_VARIABLE = 64, MOST_SETTINGS = 128 };

typedef enum origin { FROM_PRESET, FROM_VARIABLE, FROM_FLAG } origin;

typedef struct loader {
    td_config *config;
    td_command command;
    origin origins[MOST_SETTINGS];
} loader;

static void name_variable(char variable[LONGEST_VARIABLE], const td_setting *setting)
{
    snprintf(variable, LONGEST_VARIABLE, "TENSORD_%s", setting->name);
    for (char *c = variable; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
}

static void *field_of(td_config *config, const td_setting *setting)
{
    return (char *)config + setting->field;
}

static td_status apply(loader *l, const td_setting *setting, td_text value, origin from,
                       td_error *err)
{
    origin *last = &l->origins[setting - td_settings];
    if (setting->is_list && *last != from)
        td_buffer_truncate(field_of(l->config, setting), 0);
    *last = from;
    const char *copy = td_arena_text(&l->config->arena, value.data, value.length);
    return copy ? setting->parse(field_of(l->config, setting), setting, copy, err)
                : td_fail_memory(err);
}

static td_status apply_variable(loader *l, const td_setting *setting, td_error *err)
{
    char variable[LONGEST_VARIABLE];
    name_variable(variable, setting);
    const char *value = getenv(variable);
    if (!value || setting->flag_only || !(setting->commands & l->command))
        return TD_OK;
    for (td_text item, rest = td_text_of(value);
         td_text_next(&item, &rest, setting->is_list ? ':' : '\0');)
        if (item.length && apply(l, setting, td_text_trim(item), FROM_VARIABLE, err) != TD_OK)
            return td_error_context(err, "%s", variable);
    return TD_OK;
}

static const td_setting *find_flag(const loader *l, td_text name, td_error *err)
{
    td_nearest nearest = {.wanted = name, .most = 1};
    for (const td_setting *setting = td_settings; setting->name; setting++) {
        if (!(setting->commands & l->command))
            continue;
        if (td_text_is(name, setting->name))
            return setting;
        td_nearest_offer(&nearest, td_text_of(setting->name));
    }
    err->code = td_fail(err, TD_BAD_SETTING, "there is no option --%.*s here; did you mean --%.*s?",
                        TD_SHOW(name), TD_SHOW(nearest.names[0]));
    return NULL;
}

/* Applies argv[*at], and steps over its value if that is the next argument. */
static td_status apply_flag(loader *l, int argc, char **argv, int *at, td_error *err)
{
    const char *flag = strcmp(argv[*at], "-h") == 0 ? "help" : argv[*at] + strspn(argv[*at], "-");
    td_text name, value = td_text_of(flag);
    td_text_next(&name, &value, '=');
    const td_setting *setting = find_flag(l, name, err);
    if (!setting)
        return TD_BAD_SETTING;
    if (!value.data && setting->value && *at + 1 == argc)
        return td_fail(err, TD_BAD_SETTING, "--%s needs a value: %s", setting->name,
                       setting->value);
    if (!value.data)
        value = td_text_of(setting->value ? argv[++*at] : "true");
    if (apply(l, setting, value, FROM_FLAG, err) != TD_OK)
        return td_error_context(err, "--%s", setting->name);
    return TD_OK;
}

td_status td_config_load(td_config *config, td_command command, int argc, char **argv,
                         td_error *err)
{
    *config = (td_config){0};
    loader l = {.config = config, .command = command};
    for (const td_setting *setting = td_settings; setting->name; setting++) {
        if (setting->preset)
            TD_TRY(apply(&l, setting, td_text_of(setting->preset), FROM_PRESET, err));
        TD_TRY(apply_variable(&l, setting, err));
    }
    bool flags_ended = false;
    for (int at = 0; at < argc; at++) {
        if (flags_ended || argv[at][0] != '-')
            TD_TRY(apply(&l, td_settings, td_text_of(argv[at]), FROM_FLAG, err));
        else if (strcmp(argv[at], "--") == 0)
            flags_ended = true;
        else
            TD_TRY(apply_flag(&l, argc, argv, &at, err));
    }
    return TD_OK;
}

void td_config_free(td_config *config)
{
    for (const td_setting *setting = td_settings; setting->name; setting++)
        if (setting->is_list)
            td_buffer_free(field_of(config, setting));
    td_arena_free(&config->arena);
}

void td_settings_print_help(FILE *out, td_command command)
{
    for (const td_setting *setting = td_settings; setting->name; setting++) {
        if (!(setting->commands & command))
            continue;
        char variable[LONGEST_VARIABLE];
        name_variable(variable, setting);
        fprintf(out, "  --%s%s%s", setting->name, setting->value ? " " : "",
                setting->value ? setting->value : "");
        if (!setting->flag_only)
            fprintf(out, "  (%s%s%s%s)", variable, setting->is_list ? "; repeatable" : "",
                    setting->preset ? "; default " : "", setting->preset ? setting->preset : "");
        fprintf(out, "\n      %s\n", setting->help);
    }
}
