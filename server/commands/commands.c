#include "server/commands/commands.h"

#include "core/base/log.h"
#include "core/formats/plugins.h"

int td_exit_status(td_status status, const td_error *err)
{
    if (status == TD_OK)
        return TD_EXIT_DONE;
    td_log("%s", err->message);
    return status == TD_BAD_SETTING ? TD_EXIT_USAGE : TD_EXIT_FAILED;
}

td_status td_prepare_scan(td_roots *roots, const td_config *config, td_error *err)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&config->dirs, const char *); i++)
        TD_TRY(td_roots_add(roots, TD_ITEMS(&config->dirs, const char *)[i], err));
    for (size_t i = 0; i < TD_ITEM_COUNT(&config->allow_links_to, const char *); i++)
        TD_TRY(td_roots_allow_links_to(roots, TD_ITEMS(&config->allow_links_to, const char *)[i],
                                       err));
    for (size_t i = 0; i < TD_ITEM_COUNT(&config->plugin_dirs, const char *); i++)
        TD_TRY(td_plugins_add_directory(TD_ITEMS(&config->plugin_dirs, const char *)[i], err));
    return TD_OK;
}
