/* tensord serve: starts each part, obeys signals, and stops them in the opposite order. */
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/pool/cuda.h"
#include "server/commands/commands.h"
#include "server/commands/demo.h"
#include "server/daemon/keeper.h"
#include "server/daemon/setup.h"
#include "server/daemon/systemd.h"
#include "server/http/server.h"
#include "server/routes/routes.h"

typedef struct daemon_parts {
    td_address address;
    char url[TD_URL_BYTES];
    bool is_activated; /* the socket is systemd's */
    td_demo demo;
    td_setup *setup;
    td_service service;
    td_server *server;
    td_keeper *keeper;
    sigset_t signals;
} daemon_parts;

static void prepare_process(sigset_t *signals)
{
    /* Blocked before any thread starts, so that only this one takes them. */
    sigemptyset(signals);
    sigaddset(signals, SIGINT);
    sigaddset(signals, SIGTERM);
    sigaddset(signals, SIGHUP);
    pthread_sigmask(SIG_BLOCK, signals, NULL);
    signal(SIGPIPE, SIG_IGN);

    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
#ifdef M_MMAP_THRESHOLD
    /* Chunk buffers come from the heap and stay there: faulting in fresh pages for each request
     * costs several times what converting into them does. */
    mallopt(M_MMAP_THRESHOLD, 2 << 20);
    mallopt(M_TRIM_THRESHOLD, 8 << 20);
#endif
}

static td_status read_setup(td_setup **setup, daemon_parts *d, const td_config *config,
                            td_error *err)
{
    bool demo = d->service.config->demo;
    if (!config->dirs.length && !demo)
        return td_fail(err, TD_BAD_SETTING,
                       "nothing to serve. Name a directory of models, as in `tensord serve "
                       "~/models` or with `dirs =` in the config file, or try `tensord serve "
                       "--demo`");
    if (!config->tls_cert != !d->service.config->tls_cert)
        return td_fail(err, TD_BAD_SETTING, "turning TLS on or off takes a restart");
    TD_TRY(td_setup_read(setup, config, &d->address, err));
    if (!demo)
        return TD_OK;
    td_roots *roots = &(*setup)->roots;
    const char *named = td_arena_printf(&roots->arena, TD_DEMO_NAME "=%s", d->demo.directory);
    return named ? td_roots_add(roots, named, err) : td_fail_memory(err);
}

static void use_secrets(daemon_parts *d, td_setup *setup)
{
    td_access_set_tokens(&d->service.access, &setup->token_digests);
    if (setup->certificate)
        td_tls_use(setup->certificate);
    setup->certificate = NULL;
}

static td_status start_engine(td_engine *engine, const td_config *config, td_error *err)
{
    td_accelerator *gpu;
    TD_TRY(td_cuda_start(&gpu, &td_cuda, config->device.device, config->device.ordinal,
                         config->cuda_memory, config->isa_mask, err));
    TD_TRY(td_pool_new(&engine->pool, (unsigned)config->workers, config->isa_mask, gpu, err));
    return td_staging_new(&engine->staging, config->staging_cache, err);
}

static td_status start_service(td_service *service, const td_roots *roots, td_error *err)
{
    const td_config *config = service->config;
    size_t route_count = 0;
    while (service->routes[route_count].method)
        route_count++;
    td_clients_init(&service->clients, config);
    td_gate_init(&service->gate, config);
    TD_TRY(td_tally_new(&service->tally, route_count, err));
    if (td_access_log_open(&service->access_log, config->access_log, config->json_access_log,
                           err) != TD_OK)
        return td_config_blame(config, config->access_log, err);
    TD_TRY(start_engine(&service->engine, config, err));
    TD_TRY(td_cache_new(&service->results, config->stats_cache, err));
    TD_TRY(td_guard_new(&service->guard, err));
    td_catalog_options options = {.roots = roots,
                                  .portable_revisions = config->portable_etags,
                                  .use_inotify = config->watch,
                                  .rescan_seconds = (unsigned)config->rescan_interval};
    return td_catalog_new(&service->catalog, &options, err);
}

static td_status start(daemon_parts *d, const td_config *config, td_error *err)
{
    td_service *service = &d->service;
    int socket;
    TD_TRY(td_systemd_take_socket(&socket, err));
    d->is_activated = socket >= 0;
    if (d->is_activated)
        TD_TRY(td_address_of_socket(&d->address, socket, err));
    else if (td_address_parse(&d->address, config->listen, err) != TD_OK)
        return td_config_blame(config, config->listen, err);
    if (config->demo)
        TD_TRY(td_demo_create(&d->demo, err));
    TD_TRY(read_setup(&d->setup, d, config, err));
    TD_TRY(td_load_plugins(config, err));
    use_secrets(d, d->setup);

    TD_TRY(start_service(service, &d->setup->roots, err));
    TD_TRY(td_keeper_start(&d->keeper, service, err));
    if (!d->is_activated)
        TD_TRY(td_listen(&socket, &d->address, err));
    TD_TRY(td_server_start(&d->server, service, socket, err));
    td_address_url(d->url, &d->address, config->tls_cert != NULL);
    td_log("listening on %s (%u workers, %s)", d->url, td_pool_workers(service->engine.pool),
           td_isa_names[td_pool_kernels(service->engine.pool)->isa]);
    if (config->demo)
        td_demo_print_examples(d->url, config->token_file != NULL);
    return TD_OK;
}

static td_status replace_setup(daemon_parts *d, td_error *err)
{
    const td_config *running = d->service.config;
    td_config config;
    td_setup *setup = NULL;
    td_status status = td_config_load(&config, TD_SERVE, running->argc, running->argv, NULL, err);
    if (status == TD_OK)
        status = read_setup(&setup, d, &config, err);
    if (status == TD_OK) {
        /* New tokens first, so that an old one never opens a new directory. */
        use_secrets(d, setup);
        td_catalog_set_roots(d->service.catalog, &setup->roots);
        td_setup *old = d->setup;
        d->setup = setup;
        setup = old;
        for (const td_setting *setting = td_settings; setting->name; setting++)
            if (!setting->reloads && !td_config_agrees(&config, running, setting))
                td_log_warning("%s has changed, which takes a restart", setting->name);
    }
    td_setup_free(setup);
    td_config_free(&config);
    return status;
}

static void reload(daemon_parts *d)
{
    td_error err, refusal;
    td_systemd_reloading();
    if (td_access_log_reopen(&d->service.access_log, &err) != TD_OK)
        td_log_error("the access log stays in its old file: %s", err.message);
    bool replaced = replace_setup(d, &refusal) == TD_OK;
    if (td_catalog_rescan(d->service.catalog, &err) != TD_OK)
        td_log_warning("the scan failed: %s", err.message);
    if (replaced) {
        td_log("reloaded");
        td_systemd_ready("serving on %s", d->url);
    } else {
        td_log_error("not reloaded, so the old settings stay: %s", refusal.message);
        td_systemd_ready("serving on %s; the last reload failed: %s", d->url, refusal.message);
    }
}

static bool is_stop(int signal_number)
{
    return signal_number == SIGINT || signal_number == SIGTERM;
}

static int wait_for_signal(const daemon_parts *d, long ms)
{
    return sigtimedwait(&d->signals, NULL, &(struct timespec){.tv_nsec = ms * 1000 * 1000});
}

static bool is_indexed(td_catalog *catalog, unsigned wait_ms)
{
    td_snapshot *snapshot;
    td_error unused;
    bool indexed = td_catalog_snapshot(&snapshot, catalog, wait_ms, &unused) == TD_OK;
    td_snapshot_unref(snapshot);
    return indexed;
}

static void run_until_stopped(daemon_parts *d)
{
    bool wants_reload = false;
    while (!is_indexed(d->service.catalog, 100)) {
        int number = wait_for_signal(d, 0);
        if (is_stop(number))
            return;
        wants_reload |= number == SIGHUP;
        td_systemd_starting();
    }
    td_systemd_ready("serving on %s", d->url);
    for (int number = wants_reload ? SIGHUP : 0; !is_stop(number);
         number = sigwaitinfo(&d->signals, NULL))
        if (number == SIGHUP)
            reload(d);
}

/* Lets transfers finish, until the deadline or a second signal. */
static void drain(daemon_parts *d)
{
    uint64_t seconds = d->service.config->shutdown_timeout, deadline = td_now_ms() + seconds * 1000;
    td_systemd_stopping(seconds);
    td_server_drain(d->server, d->is_activated);
    td_catalog_stop(d->service.catalog);
    td_log("stopping; %ju answers under way get up to %ju seconds",
           (uintmax_t)d->service.tally->under_way, (uintmax_t)seconds);
    while (d->service.tally->under_way && td_now_ms() < deadline)
        if (is_stop(wait_for_signal(d, 10)))
            return;
}

/* Connections use everything else, so they go first. */
static void stop(daemon_parts *d)
{
    td_server_stop(d->server);
    td_keeper_stop(d->keeper);
    td_catalog_free(d->service.catalog);
    td_guard_free(d->service.guard);
    td_cache_free(d->service.results);
    td_staging_free(d->service.engine.staging);
    td_pool_free(d->service.engine.pool);
    td_access_log_close(&d->service.access_log);
    free(d->service.tally);
    td_access_free(&d->service.access);
    td_tls_end();
    td_setup_free(d->setup);
    td_demo_remove(&d->demo);
}

int td_serve(const td_config *config)
{
    daemon_parts d = {.service = {.config = config, .routes = td_routes}};
    td_error err;
    prepare_process(&d.signals);
    td_access_init(&d.service.access, &d.address);
    td_status status = start(&d, config, &err);
    if (status == TD_OK) {
        run_until_stopped(&d);
        drain(&d);
    }
    stop(&d);
    return td_exit_status(status, &err);
}
