#include "config/help.h"

#include <stdio.h>

static void print_setting(const td_setting *setting)
{
    char variable[TD_VARIABLE_BYTES];
    td_setting_variable(variable, setting);
    printf("  --%s%s%s", setting->name, setting->value ? " " : "",
           setting->value ? setting->value : "");
    if (!setting->flag_only)
        printf("  (%s%s%s%s)", variable, setting->is_list ? "; repeatable" : "",
               setting->preset ? "; default " : "", setting->preset ? setting->preset : "");
    printf("\n      %s\n", setting->help);
}

void td_print_command_help(const td_command_info *command)
{
    printf("tensord %s %s\n  %s\n\n", command->name, command->arguments, command->help);
    for (const td_setting *setting = td_settings; setting->name; setting++)
        if (setting->commands & command->id)
            print_setting(setting);
}

void td_print_help(void)
{
    printf("tensord serves the tensors of model files over HTTP, as stored or converted.\n"
           "A flag outranks its variable, which outranks its key in the config file.\n"
           "In a variable, ':' separates the items of a list, and ',' those of origins.\n\n");
    for (const td_command_info *command = td_commands; command->name; command++) {
        td_print_command_help(command);
        if (command->id == command->settings_of)
            printf("\n");
    }
    printf("tensord --version\n");
}
