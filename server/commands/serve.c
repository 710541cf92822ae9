/* tensord serve: starts each part, waits for a signal, and stops them in the opposite order. */
#include <malloc.h>
#include <signal.h>
#include <sys/resource.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/pool/cuda.h"
#include "server/commands/commands.h"
#include "server/commands/demo.h"
#include "server/http/server.h"
#include "server/routes/routes.h"

typedef struct daemon_parts {
    td_address address;
    td_demo demo;
    td_roots roots;
    td_service service;
    td_server *server;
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

static td_status gather_roots(daemon_parts *d, const td_config *config, td_error *err)
{
    if (!config->dirs.length && !config->demo)
        return td_fail(
            err, TD_BAD_SETTING,
            "nothing to serve. Name a directory of models, as in `tensord serve ~/models`, "
            "or try `tensord serve --demo`");
    TD_TRY(td_prepare_scan(&d->roots, config, err));
    if (!config->demo)
        return TD_OK;
    TD_TRY(td_demo_create(&d->demo, err));
    const char *named = td_arena_printf(&d->roots.arena, TD_DEMO_NAME "=%s", d->demo.directory);
    return named ? td_roots_add(&d->roots, named, err) : td_fail_memory(err);
}

static td_status start_engine(td_engine *engine, const td_config *config, td_error *err)
{
    td_accelerator *gpu;
    TD_TRY(td_cuda_start(&gpu, &td_cuda, config->device.device, config->device.ordinal,
                         config->cuda_memory, config->isa_mask, err));
    TD_TRY(td_pool_new(&engine->pool, (unsigned)config->workers, config->isa_mask, gpu, err));
    return td_staging_new(&engine->staging, config->staging_cache, err);
}

static td_status start(daemon_parts *d, const td_config *config, td_error *err)
{
    td_service *service = &d->service;
    TD_TRY(gather_roots(d, config, err));
    TD_TRY(td_address_parse(&d->address, config->listen, err));
    TD_TRY(td_access_init(&service->access, &d->address, config->token_file,
                          config->allow_anonymous, err));
    TD_TRY(start_engine(&service->engine, config, err));
    TD_TRY(td_guard_new(&service->guard, err));
    td_catalog_options options = {.roots = &d->roots,
                                  .portable_revisions = config->portable_etags,
                                  .use_inotify = config->watch,
                                  .rescan_seconds = (unsigned)config->rescan_interval};
    TD_TRY(td_catalog_new(&service->catalog, &options, err));

    int socket;
    char url[TD_URL_BYTES];
    TD_TRY(td_listen(&socket, url, &d->address, err));
    TD_TRY(td_server_start(&d->server, service, socket, err));
    td_log("listening on %s (%u workers, %s)", url, td_pool_workers(service->engine.pool),
           td_isa_names[td_pool_kernels(service->engine.pool)->isa]);
    if (config->demo)
        td_demo_print_examples(url, config->token_file != NULL);
    return TD_OK;
}

static void run_until_stopped(daemon_parts *d)
{
    td_error err;
    for (int number = 0; number != SIGINT && number != SIGTERM;) {
        number = sigwaitinfo(&d->signals, NULL);
        if (number == SIGHUP && td_catalog_rescan(d->service.catalog, &err) != TD_OK)
            td_log("the scan failed: %s", err.message);
    }
}

/* Lets transfers finish, until the deadline or a second signal. */
static void drain(daemon_parts *d)
{
    uint64_t seconds = d->service.config->shutdown_timeout, deadline = td_now_ms() + seconds * 1000;
    td_server_drain(d->server);
    td_catalog_stop(d->service.catalog);
    td_log("stopping; %u answers under way get up to %ju seconds",
           td_server_requests_under_way(d->server), (uintmax_t)seconds);
    while (td_server_requests_under_way(d->server) && td_now_ms() < deadline) {
        int number =
            sigtimedwait(&d->signals, NULL, &(struct timespec){.tv_nsec = 10L * 1000 * 1000});
        if (number == SIGINT || number == SIGTERM)
            return;
    }
}

/* Connections use everything else, so they go first. */
static void stop(daemon_parts *d)
{
    td_server_stop(d->server);
    td_catalog_free(d->service.catalog);
    td_guard_free(d->service.guard);
    td_staging_free(d->service.engine.staging);
    td_pool_free(d->service.engine.pool);
    td_access_free(&d->service.access);
    td_roots_free(&d->roots);
    td_demo_remove(&d->demo);
}

int td_serve(const td_config *config)
{
    daemon_parts d = {.service = {.config = config, .routes = td_routes}};
    td_error err;
    prepare_process(&d.signals);
    td_status status = start(&d, config, &err);
    if (status == TD_OK) {
        run_until_stopped(&d);
        drain(&d);
    }
    stop(&d);
    return td_exit_status(status, &err);
}
