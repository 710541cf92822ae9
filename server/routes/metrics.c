/* GET /metrics, in Prometheus's text format. No label holds anything that a user wrote. */
#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "server/http/response.h"
#include "server/routes/routes.h"

enum { LABELS_BYTES = 128 };

/* The family that samples are being written for. */
typedef struct metrics_writer {
    td_buffer text;
    const char *name;
} metrics_writer;

static void begin_family(metrics_writer *p, const char *name, const char *help)
{
    const char *type = td_ends_with(name, "_total")              ? "counter"
                       : td_ends_with(name, "_duration_seconds") ? "histogram"
                                                                 : "gauge";
    td_buffer_printf(&p->text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
    p->name = name;
}

static void add_sample(metrics_writer *p, const char *label, const char *text, uint64_t value)
{
    td_buffer_printf(&p->text, "%s{%s=\"%s\"} %" PRIu64 "\n", p->name, label, text, value);
}

static void add_number(metrics_writer *p, const char *name, const char *help, double value)
{
    begin_family(p, name, help);
    td_buffer_printf(&p->text, "%s %.15g\n", name, value);
}

/* Calls `add` for each route that has had a request. */
typedef void route_fn(metrics_writer *p, const char *labels, const td_route_counters *route);

static void add_by_route(metrics_writer *p, const td_service *service, const char *name,
                         const char *help, route_fn *add)
{
    begin_family(p, name, help);
    for (size_t i = 0; i <= service->counters->route_count; i++) {
        const td_route *route = &service->routes[i];
        const td_route_counters *counters = &service->counters->routes[i];
        char labels[LABELS_BYTES];
        snprintf(labels, sizeof labels, "method=\"%s\",route=\"%s\"",
                 route->method ? route->method : "other", route->method ? route->path : "other");
        if (counters->last_byte.sum_us)
            add(p, labels, counters);
    }
}

static void add_statuses(metrics_writer *p, const char *labels, const td_route_counters *route)
{
    for (unsigned status = 0; status < TD_HTTP_STATUS_LIMIT; status++)
        if (route->by_status[status])
            td_buffer_printf(&p->text, "%s{%s,status=\"%u\"} %" PRIu64 "\n", p->name, labels,
                             status, (uint64_t)route->by_status[status]);
}

static void add_bytes(metrics_writer *p, const char *labels, const td_route_counters *route)
{
    td_buffer_printf(&p->text, "%s{%s} %" PRIu64 "\n", p->name, labels, (uint64_t)route->bytes);
}

static void add_cuts(metrics_writer *p, const char *labels, const td_route_counters *route)
{
    td_buffer_printf(&p->text, "%s{%s} %" PRIu64 "\n", p->name, labels, (uint64_t)route->cut_short);
}

static void add_histogram(metrics_writer *p, const char *labels, const td_histogram *histogram)
{
    uint64_t count = 0;
    for (size_t i = 0; i < TD_BUCKETS; i++) {
        char bound[16] = "+Inf";
        if (i < TD_BUCKETS - 1)
            snprintf(bound, sizeof bound, "%g", (double)td_bucket_us[i] / 1e6);
        count += histogram->counts[i];
        td_buffer_printf(&p->text, "%s_bucket{%s,le=\"%s\"} %" PRIu64 "\n", p->name, labels, bound,
                         count);
    }
    td_buffer_printf(&p->text, "%s_sum{%s} %.6f\n%s_count{%s} %" PRIu64 "\n", p->name, labels,
                     (double)histogram->sum_us / 1e6, p->name, labels, count);
}

static void add_first_byte(metrics_writer *p, const char *labels, const td_route_counters *route)
{
    add_histogram(p, labels, &route->first_byte);
}

static void add_last_byte(metrics_writer *p, const char *labels, const td_route_counters *route)
{
    add_histogram(p, labels, &route->last_byte);
}

/* Several statuses can share one public error code, and a series may appear only once. */
static void add_errors(metrics_writer *p, const td_counters *counters)
{
    begin_family(p, "tensord_errors_total", "Requests that were answered with an error.");
    for (td_status code = TD_OK + 1; code < TD_STATUS_COUNT; code++) {
        uint64_t count = 0;
        bool is_first = true;
        for (td_status other = TD_OK + 1; other < TD_STATUS_COUNT; other++)
            if (strcmp(td_error_code(other), td_error_code(code)) == 0) {
                count += counters->errors[other];
                is_first &= other >= code;
            }
        if (is_first)
            add_sample(p, "code", td_error_code(code), count);
    }
}

static void add_requests(metrics_writer *p, const td_service *s)
{
    add_by_route(p, s, "tensord_requests_total", "Requests that have ended.", add_statuses);
    add_by_route(p, s, "tensord_sent_bytes_total", "Bytes of the answers that have ended.",
                 add_bytes);
    add_by_route(p, s, "tensord_answers_cut_short_total",
                 "Answers that ended early, because the client left or a file changed.", add_cuts);
    add_by_route(p, s, "tensord_first_byte_duration_seconds",
                 "From a request's headers until its answer begins, queueing included.",
                 add_first_byte);
    add_by_route(p, s, "tensord_request_duration_seconds",
                 "From a request's headers until its answer ends.", add_last_byte);
    add_errors(p, s->counters);
    add_number(p, "tensord_requests_in_flight", "Requests under way.",
               (double)s->counters->under_way);
}

static void add_limits(metrics_writer *p, td_service *s)
{
    td_admission_usage admission = td_admission_usage_of(&s->admission);
    add_number(p, "tensord_connections", "Open connections.", (double)s->connections.open);
    add_number(p, "tensord_connections_limit", "--max-connections.",
               (double)s->connections.max_regular);
    add_number(p, "tensord_connections_timed_out_total",
               "Connections that were closed for being idle or late.",
               (double)s->connections.timed_out);
    add_number(p, "tensord_conversions_active", "Large answers being computed.",
               (double)admission.conversions);
    add_number(p, "tensord_answers_stalled", "Buffered answers whose client has stopped reading.",
               (double)admission.stalled);
    add_number(p, "tensord_answers_evicted_total",
               "Stalled answers that were cut for their memory.", (double)admission.evicted);
    add_number(p, "tensord_conversions_limit", "--max-conversions.",
               (double)s->config->max_conversions);
    add_number(p, "tensord_queue_length", "Requests that wait for a slot or for memory.",
               (double)admission.queued);
    add_number(p, "tensord_buffer_bytes", "Buffer memory that requests hold.",
               (double)admission.bytes);
    add_number(p, "tensord_buffer_limit_bytes", "--buffer-memory.",
               (double)s->config->buffer_memory);
    add_number(p, "tensord_staging_bytes", "Memory that staged tensors hold.",
               (double)td_cache_bytes(s->engine.staging));
}

static void add_devices(metrics_writer *p, const td_service *s)
{
    begin_family(p, "tensord_conversions_total", "Answers that were converted, by device.");
    for (td_device device = TD_DEVICE_CPU; device < TD_DEVICE_COUNT; device++)
        add_sample(p, "device", td_device_names[device], s->counters->conversions[device]);
    td_accelerator *gpu = td_pool_accelerator(s->engine.pool);
    td_accelerator_usage usage = gpu ? gpu->usage(gpu) : (td_accelerator_usage){.lost = true};
    add_number(p, "tensord_cuda_up", "Whether a GPU is in use.", !usage.lost);
    add_number(p, "tensord_cuda_memory_bytes", "GPU memory held.", (double)usage.bytes);
    add_number(p, "tensord_cuda_errors_total", "CUDA calls that failed.", (double)usage.errors);
    add_number(p, "tensord_cuda_fallbacks_total", "Chunks that the GPU left to the CPU.",
               (double)usage.fallbacks);
}

/* `snapshot` is NULL during the first scan. */
static void add_catalog(metrics_writer *p, const td_catalog *catalog, const td_snapshot *snapshot)
{
    td_catalog_usage usage = td_catalog_usage_of(catalog);
    add_number(p, "tensord_ready", "Whether the first scan is done.", snapshot != NULL);
    add_number(p, "tensord_scans_total", "Scans begun.", (double)usage.scans);
    add_number(p, "tensord_scans_failed_total", "Scans that failed.", (double)usage.failed_scans);
    add_number(p, "tensord_last_scan_seconds", "How long the last scan took.",
               (double)usage.last_scan_ms / 1e3);
    if (!snapshot)
        return;
    begin_family(p, "tensord_models", "Models that are listed.");
    add_sample(p, "status", "ok", snapshot->model_count - snapshot->broken_count);
    add_sample(p, "status", "error", snapshot->broken_count);
    double tensors = 0;
    for (size_t i = 0; i < snapshot->model_count; i++)
        tensors += (double)snapshot->models[i]->tensor_count;
    add_number(p, "tensord_tensors", "Tensors in all models.", tensors);
}

static void add_process(metrics_writer *p)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_SELF, &usage);
    add_number(p, "process_cpu_seconds_total", "User and system time.",
               (double)(usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) +
                   (double)(usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6);

    char sizes[128];
    FILE *statm = fopen("/proc/self/statm", "re");
    if (statm && fgets(sizes, sizeof sizes, statm))
        add_number(p, "process_resident_memory_bytes", "Resident memory.",
                   strtod(sizes + strcspn(sizes, " "), NULL) * getpagesize());
    if (statm)
        fclose(statm);

    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors)
        return;
    int count = -3; /* ".", "..", and the one that reads them */
    while (readdir(descriptors))
        count++;
    closedir(descriptors);
    add_number(p, "process_open_fds", "Open descriptors.", count);
}

td_status td_route_metrics(td_request *request, td_error *err)
{
    td_service *service = request->service;
    td_error not_ready;
    bool ready = td_catalog_snapshot(&request->snapshot, service->catalog, 0, &not_ready) == TD_OK;
    metrics_writer p = {0};
    begin_family(&p, "tensord_build_info", "The program's version.");
    add_sample(&p, "version", TD_VERSION, 1);
    add_requests(&p, service);
    add_limits(&p, service);
    add_devices(&p, service);
    add_catalog(&p, service->catalog, ready ? request->snapshot : NULL);
    add_process(&p);
    return td_respond_text(request, "text/plain; version=0.0.4; charset=utf-8", &p.text, err);
}
