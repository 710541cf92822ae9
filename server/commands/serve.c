/* tensord serve: starts each part, waits for a signal, and stops them in the opposite order. */
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/gpu/cuda.h"
#include "server/commands/commands.h"
#include "server/commands/demo.h"
#include "server/daemon/daemon.h"
#include "server/daemon/systemd.h"
#include "server/daemon/timer.h"
#include "server/http/server.h"
#include "server/routes/routes.h"

typedef struct process {
    td_daemon daemon;
    bool is_activated; /* the socket is systemd's */
    td_demo demo;
    char demo_root[sizeof TD_DEMO_NAME "=" + PATH_MAX];
    td_server *server;
    td_timer *timer;
    sigset_t stop_signals;
} process;

static void prepare_process(sigset_t *stop_signals)
{
    /* Blocked before any thread starts, so that only the threads that wait for them receive
     * them. */
    sigemptyset(stop_signals);
    sigaddset(stop_signals, SIGINT);
    sigaddset(stop_signals, SIGTERM);
    sigset_t blocked = *stop_signals;
    sigaddset(&blocked, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGPIPE, SIG_IGN);

    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
#ifdef M_MMAP_THRESHOLD
    /* Chunk buffers come from the heap and stay there: faulting in fresh pages for each request
     * costs several times what converting into them does. */
    mallopt(M_MMAP_THRESHOLD, TD_MAPPED_BYTES);
    mallopt(M_TRIM_THRESHOLD, 8 << 20);
    /* No fast bins: each response's headers would fill them, and allocating its body would make
     * malloc consolidate them again. */
    mallopt(M_MXFAST, 0);
    /* Each arena keeps its own high-water mark, and by default there are eight for a core. */
    mallopt(M_ARENA_MAX, get_nprocs());
#endif
}

static td_status start_engine(td_engine *engine, const td_config *config, td_error *err)
{
    td_accelerator *gpu;
    TD_TRY(td_cuda_start(&gpu, &td_cuda, config->device.device, config->device.ordinal,
                         config->cuda_memory, config->isa_mask, err));
    return td_engine_start(engine, config, gpu, err);
}

static td_status start_service(td_service *service, const td_roots *roots, td_error *err)
{
    const td_config *config = service->config;
    size_t route_count = 0;
    while (service->routes[route_count].method)
        route_count++;
    td_connections_init(&service->connections, config);
    TD_TRY(td_counters_new(&service->counters, route_count, err));
    if (td_access_log_open(&service->access_log, config->access_log, config->json_access_log,
                           err) != TD_OK)
        return td_config_blame(config, config->access_log, err);
    TD_TRY(start_engine(&service->engine, config, err));
    td_admission_init(&service->admission, config, service->engine.plans);
    TD_TRY(td_sendfile_monitor_new(&service->monitor, err));
    td_catalog_options options = {.roots = roots,
                                  .portable_revisions = config->portable_etags,
                                  .use_inotify = config->watch,
                                  .rescan_seconds = (unsigned)config->rescan_interval};
    return td_catalog_new(&service->catalog, &options, err);
}

static td_status start(process *p, const td_config *config, td_error *err)
{
    td_daemon *d = &p->daemon;
    td_service *service = &d->service;
    int socket;
    TD_TRY(td_systemd_socket(&socket, err));
    p->is_activated = socket >= 0;
    if (p->is_activated)
        TD_TRY(td_address_of_socket(&d->address, socket, err));
    else if (td_address_parse(&d->address, config->listen, err) != TD_OK)
        return td_config_blame(config, config->listen, err);
    if (config->demo) {
        TD_TRY(td_demo_create(&p->demo, err));
        snprintf(p->demo_root, sizeof p->demo_root, TD_DEMO_NAME "=%s", p->demo.directory);
        d->extra_root = p->demo_root;
    }
    TD_TRY(td_daemon_apply(d, config, err));
    TD_TRY(td_load_plugins(config, err));

    TD_TRY(start_service(service, &d->setup->roots, err));
    TD_TRY(td_timer_start(&p->timer, service, err));
    if (!p->is_activated)
        TD_TRY(td_listen(&socket, &d->address, err));
    TD_TRY(td_server_start(&p->server, service, socket, err));
    td_address_url(d->url, &d->address, config->tls_cert != NULL);
    TD_TRY(td_reloader_start(d, err)); /* so that all threads exist when this is logged */
    td_log("listening on %s (%u workers, %s)", d->url, td_pool_workers(service->engine.pool),
           td_isa_names[td_pool_kernels(service->engine.pool)->isa]);
    if (config->demo)
        td_demo_print_examples(d->url, config->token_file != NULL);
    return TD_OK;
}

/* Lets transfers finish, until the deadline or a second signal. */
static void drain(process *p)
{
    td_service *service = &p->daemon.service;
    uint64_t seconds = service->config->shutdown_timeout, deadline = td_now_ms() + seconds * 1000;
    td_server_drain(p->server, p->is_activated);
    td_systemd_stopping(seconds);
    td_catalog_stop(service->catalog);
    uintmax_t under_way = service->counters->under_way;
    if (under_way)
        td_log("stopping; waiting up to %ju s for %ju request%s", (uintmax_t)seconds, under_way,
               td_plural(under_way));
    else
        td_log("stopping");
    struct timespec pause = {.tv_nsec = 10L * 1000 * 1000};
    while (td_connections_busy(&service->connections) && td_now_ms() < deadline)
        if (sigtimedwait(&p->stop_signals, NULL, &pause) > 0)
            return;
}

/* Connections use everything else, so they go first. */
static void stop(process *p)
{
    td_service *service = &p->daemon.service;
    td_server_stop(p->server);
    td_reloader_stop(&p->daemon);
    td_timer_stop(p->timer);
    td_catalog_free(service->catalog);
    td_sendfile_monitor_free(service->monitor);
    td_engine_stop(&service->engine);
    td_access_log_close(&service->access_log);
    free(service->counters);
    td_access_free(&service->access);
    td_tls_end();
    td_setup_free(p->daemon.setup);
    td_demo_remove(&p->demo);
}

int td_serve(const td_config *config)
{
    process p = {.daemon.service = {.config = config, .routes = td_routes}};
    td_error err;
    prepare_process(&p.stop_signals);
    td_access_init(&p.daemon.service.access, &p.daemon.address);
    td_status status = start(&p, config, &err);
    if (status == TD_OK) {
        sigwait(&p.stop_signals, &(int){0});
        drain(&p);
    }
    stop(&p);
    return td_exit_status(status, &err);
}
