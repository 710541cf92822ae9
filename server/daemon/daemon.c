#include "server/daemon/daemon.h"

#include <signal.h>

#include "core/base/log.h"
#include "server/daemon/systemd.h"

static td_status check_change(const td_daemon *d, const td_config *config, td_error *err)
{
    if (!config->dirs.length && !d->extra_root)
        return td_fail(err, TD_BAD_SETTING,
                       "nothing to serve. Name a directory of models, as in `tensord serve "
                       "~/models` or with `dirs =` in the config file, or try `tensord serve "
                       "--demo`");
    if (!config->tls_cert != !d->service.config->tls_cert)
        return td_fail(err, TD_BAD_SETTING, "turning TLS on or off takes a restart");
    /* This applies on loopback too, since a proxy may be in front. */
    if (d->service.access.needs_token && !config->token_file && !config->allow_anonymous)
        return td_fail(err, TD_BAD_SETTING,
                       "there is no token file any more; to let everyone in, set allow-anonymous");
    return TD_OK;
}

td_status td_daemon_apply(td_daemon *d, const td_config *config, td_error *err)
{
    td_setup *setup;
    TD_TRY(check_change(d, config, err));
    TD_TRY(td_setup_read(&setup, config, &d->address, err));
    if (d->extra_root && td_roots_add(&setup->roots, d->extra_root, err) != TD_OK) {
        td_setup_free(setup);
        return err->code;
    }
    if (setup->certificate)
        td_tls_use(setup->certificate);
    setup->certificate = NULL;

    /* Until the new directories are served, only tokens that are in both the old and the new list
     * work, for the models that both give them. Otherwise an old token could read new models, or
     * the reverse. */
    td_catalog *catalog = d->service.catalog;
    td_access_narrow(&d->service.access, &setup->tokens);
    if (catalog)
        td_catalog_set_roots(catalog, &setup->roots);
    td_setup_free(d->setup);
    d->setup = setup;
    if (catalog && td_catalog_rescan(catalog, err) != TD_OK)
        return td_error_context(err, "new tokens wait for the next reload, since the scan failed");
    td_access_set_tokens(&d->service.access, &setup->tokens);
    return TD_OK;
}

static td_status apply_anew(td_daemon *d, td_error *err)
{
    const td_config *running = d->service.config;
    td_config config;
    td_status status = td_config_load(&config, TD_SERVE, running->argc, running->argv, NULL, err);
    if (status == TD_OK)
        status = td_daemon_apply(d, &config, err);
    for (const td_setting *setting = td_settings; status == TD_OK && setting->name; setting++)
        if (!setting->reloads && !td_config_agrees(&config, running, setting))
            td_log_warning("%s has changed, which takes a restart", setting->name);
    td_config_free(&config);
    return status;
}

/* Waits a second for the first scan, and returns whether it is done. */
static bool check_scopes(td_daemon *d)
{
    td_snapshot *snapshot;
    td_error unused;
    if (td_catalog_snapshot(&snapshot, d->service.catalog, 1000, &unused) != TD_OK)
        return false;
    td_access_check_scopes(&d->service.access, snapshot);
    td_snapshot_unref(snapshot);
    return true;
}

static void reload(td_daemon *d)
{
    td_error err, unused;
    td_systemd_reloading();
    if (td_access_log_reopen(&d->service.access_log, &err) != TD_OK)
        td_log_error("the access log stays in its old file: %s", err.message);
    td_status status = apply_anew(d, &err);
    if (status == TD_BAD_SETTING) /* SIGHUP rescans even then */
        td_catalog_rescan(d->service.catalog, &unused);
    if (d->service.draining)
        return;
    if (status == TD_OK) {
        check_scopes(d);
        td_log("reloaded");
        td_systemd_ready("serving on %s", d->url);
    } else {
        td_log_error("not reloaded%s: %s",
                     status == TD_BAD_SETTING ? ", so the old settings stay" : "", err.message);
        td_systemd_ready("serving on %s; the last reload failed: %s", d->url, err.message);
    }
}

static void *obey_hangups(void *argument)
{
    td_daemon *d = argument;
    while (!check_scopes(d)) {
        if (d->service.draining)
            return NULL;
        td_systemd_starting();
    }
    if (!d->service.draining)
        td_systemd_ready("serving on %s", d->url);

    sigset_t hangup;
    sigemptyset(&hangup);
    sigaddset(&hangup, SIGHUP);
    for (int number; sigwait(&hangup, &number) == 0 && !d->service.draining;)
        reload(d);
    return NULL;
}

td_status td_reloader_start(td_daemon *d, td_error *err)
{
    int errnum = pthread_create(&d->reloader, NULL, obey_hangups, d);
    d->has_reloader = !errnum;
    return errnum ? td_fail_errno(err, errnum, "cannot start the thread that reloads") : TD_OK;
}

void td_reloader_stop(td_daemon *d)
{
    if (!d->has_reloader)
        return;
    pthread_kill(d->reloader, SIGHUP);
    pthread_join(d->reloader, NULL);
}
