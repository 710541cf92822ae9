/* Questions about where a loaded config's values came from. */
#include "config/settings.h"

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
