#include <jansson.h>
#include <signal.h>
#include <unistd.h>

#include "config/help.h"
#include "core/base/log.h"
#include "core/base/nearest.h"
#include "server/commands/commands.h"

static int dispatch(td_command command, const td_config *config)
{
    switch (command) {
    case TD_SERVE:
        return td_serve(config);
    case TD_INSPECT:
        return td_inspect(config);
    case TD_COMPATIBLE:
        return td_compatible(config);
    case TD_CHECK:
        return td_check_command(config);
    case TD_CONVERT:
        return td_convert_command(config);
    case TD_PUBLISH:
        return td_publish(config);
    case TD_CHECK_CONFIG:
        return td_check_config(config);
    }
    return TD_EXIT_USAGE;
}

static int run(const td_command_info *command, int argc, char **argv)
{
    /* `serve` reads a config file only if it is given one, so that a user's daemon does not pick up
     * the system's settings. */
    static const char system_file[] = "/etc/tensord/tensord.ini";
    bool checks_system = command->id == TD_CHECK_CONFIG && access(system_file, F_OK) == 0;

    td_config config;
    td_error err;
    td_status status = td_config_load(&config, command->settings_of, argc, argv,
                                      checks_system ? system_file : NULL, &err);
    int exit_status = td_exit_status(status, &err);
    if (status == TD_OK && config.help)
        td_print_command_help(command);
    else if (status == TD_OK)
        exit_status = dispatch(command->id, &config);
    td_config_free(&config);
    return exit_status;
}

int main(int argc, char **argv)
{
    signal(SIGXFSZ, SIG_IGN); /* a limit on the size of files is then an error like a full disk */
    if (argc < 2) {
        td_log("to start, run `tensord serve DIR` or `tensord serve --demo`; see `tensord --help`");
        return TD_EXIT_USAGE;
    }
    const char *name = argv[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        td_print_help();
        return TD_EXIT_DONE;
    }
    if (strcmp(name, "--version") == 0) {
        printf("tensord %s\n", TD_VERSION);
        return TD_EXIT_DONE;
    }
    json_object_seed(0); /* before there are threads to race for it */

    td_nearest nearest = {.wanted = td_text_of(name), .max_count = 1};
    for (const td_command_info *command = td_commands; command->name; command++) {
        if (strcmp(name, command->name) == 0)
            return run(command, argc - 2, argv + 2);
        td_nearest_offer(&nearest, td_text_of(command->name));
    }
    td_log("there is no command '%s'%s See `tensord --help`", name,
           nearest.count ? td_nearest_hint(&nearest) : ".");
    return TD_EXIT_USAGE;
}
