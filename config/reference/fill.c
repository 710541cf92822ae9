/* Copies a template from standard input, replacing each line such as @man-options@ with that view
 * of the settings and commands tables. It runs during the build and is not installed. */
#include <stdio.h>
#include <stdlib.h>

#include "config/settings.h"
#include "core/base/text.h"
#include "core/base/util.h"

enum { COMMENT_COLUMNS = 96 };

/* The commands that accept a setting, as "serve, check". */
static void print_commands_of(const td_setting *setting)
{
    const char *separator = "";
    for (const td_command_info *command = td_commands; command->name; command++)
        if (setting->commands & command->id) {
            printf("%s%s", separator, command->name);
            separator = ", ";
        }
}

static void print_roff(const char *text)
{
    printf("\\&"); /* or roff would read a leading dot as a command */
    for (; *text; text++)
        if (*text == '-' || *text == '\\')
            printf(*text == '-' ? "\\-" : "\\e");
        else
            putchar(*text);
}

/* `dashes` and `name` in bold, then `value` in italics, then the help on the next line. */
static void print_man_entry(const char *dashes, const char *name, const char *value,
                            const char *help)
{
    printf(".TP\n\\fB%s", dashes);
    print_roff(name);
    printf("\\fR \\fI");
    print_roff(value ? value : "");
    printf("\\fR\n");
    print_roff(help);
    printf("\n");
}

static void man_commands(void)
{
    for (const td_command_info *command = td_commands; command->name; command++)
        print_man_entry("", command->name, command->arguments, command->help);
}

static void man_options(void)
{
    for (const td_setting *setting = td_settings; setting->name; setting++) {
        print_man_entry("\\-\\-", setting->name, setting->value, setting->help);
        printf(".br\n%s ", setting->is_list ? "A list, for" : "For");
        print_commands_of(setting);
        if (setting->preset) {
            printf("; default ");
            print_roff(setting->preset);
        }
        char variable[TD_VARIABLE_BYTES];
        td_setting_variable(variable, setting);
        if (!setting->flag_only)
            printf("; variable \\fB%s\\fR", variable);
        printf("%s.\n", setting->has_colons ? ", with commas between items" : "");
    }
}

static void bash_commands(void)
{
    printf("        choices='");
    for (const td_command_info *command = td_commands; command->name; command++)
        printf("%s ", command->name);
    printf("--help --version'\n");
}

static void bash_flags(void)
{
    for (const td_command_info *command = td_commands; command->name; command++) {
        printf("    %s) choices='", command->name);
        for (const td_setting *setting = td_settings; setting->name; setting++)
            if (setting->commands & command->settings_of)
                printf(" --%s", setting->name);
        printf("' ;;\n");
    }
}

/* A value's lower-case parts are typed as they stand: "auto|cuda[:N]" offers auto and cuda. */
static void print_choices(const char *value)
{
    printf(" choices='");
    for (const char *c = value; *c && !strchr("[ABCDEFGHIJKLMNOPQRSTUVWXYZ", *c); c++)
        putchar(*c == '|' ? ' ' : *c);
    printf("'");
}

static void bash_values(void)
{
    for (const td_setting *setting = td_settings; setting->name; setting++) {
        if (!setting->value)
            continue;
        printf("    --%s)", setting->name);
        if (td_ends_with(setting->value, "DIR"))
            printf(" paths=dirnames");
        else if (td_ends_with(setting->value, "FILE"))
            printf(" paths=default");
        else
            print_choices(setting->value);
        printf(" ;;\n");
    }
}

static void print_comment(const char *text)
{
    size_t column = COMMENT_COLUMNS;
    for (td_text word, rest = td_text_of(text); td_text_next(&word, &rest, ' ');) {
        if (column + word.length >= COMMENT_COLUMNS) {
            printf("\n#");
            column = 1;
        }
        printf(" %.*s", (int)word.length, word.data);
        column += 1 + word.length;
    }
}

static void ini_keys(void)
{
    for (const td_setting *setting = td_settings; setting->name; setting++) {
        if (!td_setting_has_key(setting))
            continue;
        const char *preset = setting->preset ? setting->preset : setting->value ? "" : "false";
        print_comment(setting->help);
        printf("\n# Takes %s%s%s.\n", setting->value ? setting->value : "true|false",
               setting->is_list ? "; repeat the key for more" : "",
               setting->reloads ? "; a reload applies it" : "");
        printf("#%s =%s%s\n", setting->name, *preset ? " " : "", preset);
    }
}

static void print_escaping(const char *text, const char *special)
{
    for (; *text; text++)
        printf(strchr(special, *text) ? "\\%c" : "%c", *text);
}

static void markdown_table(bool flag_only)
{
    printf("| flag | default | commands | meaning |\n|---|---|---|---|\n");
    for (const td_setting *setting = td_settings; setting->name; setting++) {
        if (setting->flag_only != flag_only)
            continue;
        printf("| `--%s%s", setting->name, setting->value ? " " : "");
        print_escaping(setting->value ? setting->value : "", "|");
        printf("` | ");
        if (setting->preset)
            printf("`%s` ", setting->preset);
        printf("| ");
        print_commands_of(setting);
        printf(" | %s%s%s%s", setting->is_list ? "*list*. " : "",
               setting->has_colons ? "*commas*. " : "", setting->reloads ? "*reloads*. " : "",
               !flag_only && !td_setting_has_key(setting) ? "*no key*. " : "");
        print_escaping(setting->help, "|*<\\");
        printf(" |\n");
    }
}

static void markdown_settings(void)
{
    markdown_table(false);
}

static void markdown_flags(void)
{
    markdown_table(true);
}

static const struct {
    const char *marker;
    void (*print)(void);
} views[] = {
    {"@man-commands@\n", man_commands},
    {"@man-options@\n", man_options},
    {"@bash-commands@\n", bash_commands},
    {"@bash-flags@\n", bash_flags},
    {"@bash-values@\n", bash_values},
    {"@ini-keys@\n", ini_keys},
    {"@markdown-settings@\n", markdown_settings},
    {"@markdown-flags@\n", markdown_flags},
};

static bool print_view(const char *marker)
{
    for (size_t i = 0; i < TD_COUNT(views); i++)
        if (strcmp(marker, views[i].marker) == 0) {
            views[i].print();
            return true;
        }
    fprintf(stderr, "there is no view called %s", marker);
    return false;
}

int main(void)
{
    for (char line[4096]; fgets(line, sizeof line, stdin);)
        if (line[0] != '@')
            fputs(line, stdout);
        else if (!print_view(line))
            return EXIT_FAILURE;
    return ferror(stdin) || fflush(stdout) || ferror(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}
