/* tensord compatible: the response of the route of that name, for models given as paths. */
#include "core/json/json.h"
#include "server/commands/commands.h"
#include "server/routes/describe.h"

static td_status load(td_model **model, const td_config *config, const char *path, td_error *err)
{
    td_status status = td_open_model(model, config, path, err);
    if (status != TD_OK)
        return status == TD_AMBIGUOUS_ALIAS ? TD_BAD_SETTING : status;
    if ((*model)->code != TD_OK)
        return td_fail(err, (*model)->code, "'%.300s': %s", path, (*model)->message);
    return TD_OK;
}

static td_status judge(td_fit *fit, td_model *models[2], const td_config *config, td_error *err)
{
    size_t path_count = TD_ITEM_COUNT(&config->dirs, const char *);
    if (path_count != (config->family ? 1 : 2))
        return td_fail(err, TD_BAD_SETTING,
                       "name a delta and what to try it on: tensord compatible DELTA BASE, or "
                       "tensord compatible DELTA --family FAMILY");
    TD_TRY(td_load_plugins(config, err));
    for (size_t i = 0; i < path_count; i++)
        TD_TRY(load(&models[i], config, TD_ITEMS(&config->dirs, const char *)[i], err));

    if (!config->family)
        return td_fit_base(fit, models[0], models[1], err);
    td_status status = td_fit_family(fit, models[0], config->family, err);
    return status == TD_INVALID_PARAMETER ? TD_BAD_SETTING : status;
}

static td_status print(const td_fit *fit, bool json, td_error *err)
{
    static const char *const verdicts[] = {
        [TD_UNSURE] = "unsure", [TD_FITS] = "compatible", [TD_DOES_NOT_FIT] = "not compatible"};
    td_buffer text = {0};
    if (json)
        td_json_append(&text, td_describe_fit(fit));
    else
        td_buffer_printf(&text, "%s: %s", verdicts[fit->verdict], td_buffer_text(&fit->why));
    td_buffer_puts(&text, "\n");
    td_status status = td_print(&text, err);
    td_buffer_free(&text);
    return status;
}

int td_compatible(const td_config *config)
{
    td_model *models[2] = {0};
    td_fit fit = {0};
    td_error err;
    td_status status = judge(&fit, models, config, &err);
    if (status == TD_OK)
        status = print(&fit, config->json, &err);
    td_buffer_free(&fit.why);
    td_model_unref(models[0]);
    td_model_unref(models[1]);
    if (status == TD_OK && fit.verdict != TD_FITS)
        return TD_EXIT_FAILED;
    return td_exit_status(status, &err);
}
