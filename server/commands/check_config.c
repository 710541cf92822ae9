/* tensord check-config: all that `serve` checks before it listens. */
#include "server/commands/commands.h"
#include "server/daemon/setup.h"

static td_status check(const td_config *config, td_error *err)
{
    td_address address;
    td_setup *setup;
    if (td_address_parse(&address, config->listen, err) != TD_OK)
        return td_config_blame(config, config->listen, err);
    TD_TRY(td_setup_read(&setup, config, &address, err));
    td_setup_free(setup);
    return td_load_plugins(config, err);
}

/* In the table's order, and in the form of a config file. */
static void list_choices(td_buffer *out, const td_config *config)
{
    for (const td_setting *setting = td_settings; setting->name; setting++)
        for (size_t i = 0; i < TD_ITEM_COUNT(&config->choices, td_choice); i++) {
            const td_choice *choice = &TD_ITEMS(&config->choices, td_choice)[i];
            if (choice->setting != setting || !td_setting_has_key(setting))
                continue;
            td_buffer_printf(out, "%s = ", setting->name);
            td_append_printable(out, td_text_of(choice->text));
            td_buffer_puts(out, "\n");
        }
}

int td_check_config(const td_config *config)
{
    td_error err;
    td_buffer out = {0};
    td_status status = check(config, &err);
    if (status == TD_OK) {
        list_choices(&out, config);
        td_buffer_puts(&out, "# ok: ");
        td_append_printable(&out, td_text_of(config->file ? config->file : "no config file"));
        if (!config->dirs.length && !config->demo)
            td_buffer_puts(&out,
                           "; no directory is named, so `serve` will need one as an argument");
        td_buffer_puts(&out, "\n");
        status = td_print(&out, &err);
    }
    td_buffer_free(&out);
    return td_exit_status(status, &err);
}
