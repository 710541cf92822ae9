#include "server/commands/commands.h"

#include <errno.h>
#include <stdio.h>

#include "core/base/log.h"
#include "core/catalog/scan.h"
#include "core/formats/plugins.h"
#include "server/daemon/setup.h"
#include "server/http/admission.h"

int td_exit_status(td_status status, const td_error *err)
{
    if (status == TD_OK)
        return TD_EXIT_DONE;
    td_log_error("%s", err->message);
    return status == TD_BAD_SETTING ? TD_EXIT_USAGE : TD_EXIT_FAILED;
}

td_status td_print(const td_buffer *text, td_error *err)
{
    TD_TRY(td_buffer_check(text, err));
    if (fputs(td_buffer_text(text), stdout) < 0 || fflush(stdout) != 0)
        return td_fail_errno(err, errno, "cannot write to standard output");
    return TD_OK;
}

void td_log_warnings(const td_model *model)
{
    for (size_t i = 0; i < model->warning_count; i++)
        td_log("warning: %s: %s", model->id, model->warnings[i]);
}

td_status td_engine_start(td_engine *engine, const td_config *config, td_accelerator *gpu,
                          td_error *err)
{
    TD_TRY(td_pool_new(&engine->pool, (unsigned)config->workers, config->isa_mask, gpu, err));
    TD_TRY(td_cache_new(&engine->staging, config->staging_cache, err));
    TD_TRY(td_cache_new(&engine->plans, td_plan_cache_capacity(config), err));
    return td_cache_new(&engine->results, config->stats_cache, err);
}

void td_engine_stop(td_engine *engine)
{
    td_cache_free(engine->results);
    td_cache_free(engine->plans);
    td_cache_free(engine->staging);
    td_pool_free(engine->pool);
}

td_status td_load_plugins(const td_config *config, td_error *err)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&config->plugin_dirs, const char *); i++) {
        const char *directory = TD_ITEMS(&config->plugin_dirs, const char *)[i];
        if (td_plugins_add_directory(directory, err) != TD_OK)
            return td_config_blame(config, directory, err);
    }
    return TD_OK;
}

td_status td_prepare_scan(td_roots *roots, const td_config *config, td_error *err)
{
    TD_TRY(td_gather_roots(roots, config, TD_ITEMS(&config->dirs, const char *),
                           TD_ITEM_COUNT(&config->dirs, const char *), err));
    return td_load_plugins(config, err);
}

static td_status choose_model(td_model **model, const td_snapshot *snapshot, const td_root *root,
                              const char *path, td_error *err)
{
    size_t count = snapshot->model_count;
    if (!count)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "'%s' holds no tensors in a format that tensord reads", path);
    td_model *chosen = snapshot->models[0];
    if (count > 1 && td_snapshot_resolve(&chosen, snapshot, td_text_of(root->alias), err) != TD_OK)
        return td_fail(err, TD_AMBIGUOUS_ALIAS,
                       "'%s' holds %zu models, such as %.200s and %.200s; name the file of one",
                       path, count, snapshot->models[0]->id, snapshot->models[1]->id);
    *model = td_model_ref(chosen);
    return TD_OK;
}

td_status td_open_model(td_model **model, const td_config *config, const char *path, td_error *err)
{
    td_roots roots = {0};
    td_snapshot *snapshot = NULL;
    td_status status = td_gather_roots(&roots, config, &path, 1, err);
    if (status == TD_OK)
        status = td_scan_roots(&snapshot, &(td_scan_options){.roots = &roots}, err);
    if (status == TD_OK)
        status = choose_model(model, snapshot, TD_ITEMS(&roots.served, td_root), path, err);
    td_snapshot_unref(snapshot);
    td_roots_free(&roots);
    return status;
}
