#include <jansson.h>

#include "core/base/log.h"
#include "core/base/nearest.h"
#include "core/base/util.h"
#include "server/commands/commands.h"

typedef struct command {
    const char *name, *arguments, *help;
    td_command id;
    int (*run)(const td_config *config);
} command;

static const command commands[] = {
    {"serve", "[[NAME=]DIR...] [options]", "Serve the tensors of the models in these directories.",
     TD_SERVE, td_serve},
    {"inspect", "PATH... [options]", "Say what each model is. Exits with 1 if any is broken.",
     TD_INSPECT, td_inspect},
    {"compatible", "DELTA (BASE | --family FAMILY) [options]",
     "Say whether a LoRA fits. Exits with 0 only if it does.", TD_COMPATIBLE, td_compatible},
    {"check", "PATH... [options]", "Read every tensor and report faults. Exits with 1 on any.",
     TD_CHECK, td_check_command},
    {"convert", "MODEL OUT [options]", "Write a model as one .safetensors or .bpk file.",
     TD_CONVERT, td_convert},
};

static void print_command_help(const command *c)
{
    printf("tensord %s %s\n  %s\n\n", c->name, c->arguments, c->help);
    td_settings_print_help(stdout, c->id);
}

static int print_help(void)
{
    printf("tensord serves the tensors of model files over HTTP, as stored or converted.\n"
           "A flag outranks its variable; in a variable, ':' separates the items of a list.\n\n");
    for (size_t i = 0; i < TD_COUNT(commands); i++) {
        print_command_help(&commands[i]);
        printf("\n");
    }
    printf("tensord --version\n");
    return TD_EXIT_DONE;
}

static int run(const command *c, int argc, char **argv)
{
    td_config config;
    td_error err;
    int exit_status = td_exit_status(td_config_load(&config, c->id, argc, argv, &err), &err);
    if (exit_status == TD_EXIT_DONE && config.help)
        print_command_help(c);
    else if (exit_status == TD_EXIT_DONE)
        exit_status = c->run(&config);
    td_config_free(&config);
    return exit_status;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        td_log("to start, run `tensord serve DIR` or `tensord serve --demo`; see `tensord --help`");
        return TD_EXIT_USAGE;
    }
    const char *name = argv[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0)
        return print_help();
    if (strcmp(name, "--version") == 0) {
        printf("tensord %s\n", TD_VERSION);
        return TD_EXIT_DONE;
    }
    json_object_seed(0); /* before there are threads to race for it */

    td_nearest nearest = {.wanted = td_text_of(name), .most = 1};
    for (size_t i = 0; i < TD_COUNT(commands); i++) {
        if (strcmp(name, commands[i].name) == 0)
            return run(&commands[i], argc - 2, argv + 2);
        td_nearest_offer(&nearest, td_text_of(commands[i].name));
    }
    td_log("there is no command '%s'%s See `tensord --help`", name, td_nearest_hint(&nearest));
    return TD_EXIT_USAGE;
}
