#include "server/http/router.h"

#include <strings.h>

#include "core/base/log.h"
#include "server/http/cors.h"
#include "server/http/path.h"
#include "server/http/response.h"
#include "server/http/s3_error.h"
#include "server/http/sigv4.h"

/* A request that comes during the first scan waits for it, rather than see a part of the catalog.
 */
enum { FIRST_SCAN_WAIT_MS = 30 * 1000 };

static const char models_prefix[] = "/models/", model_pattern[] = "/models/{id}";

/* For "/models/{id}/word/{name}", gives "word" and whether a name follows. */
static bool parse_pattern(td_text *word, bool *has_name, const td_route *route)
{
    if (!td_starts_with(route->path, model_pattern))
        return false;
    const char *rest = route->path + strlen(model_pattern);
    *word = (td_text){rest + (*rest == '/'), 0};
    while (word->data[word->length] && word->data[word->length] != '/')
        word->length++;
    *has_name = word->data[word->length] == '/';
    return true;
}

static bool is_route_word(const void *routes, td_text text)
{
    td_text word;
    bool has_name;
    for (const td_route *route = routes; route->method; route++)
        if (parse_pattern(&word, &has_name, route) && word.length && word.length == text.length &&
            !td_text_compare(word, text))
            return true;
    return false;
}

/* What follows "/prefix/" in the path, for a route "/prefix/{path}"; else NULL. */
static const char *find_tail(const td_route *route, const char *path)
{
    size_t length = strcspn(route->path, "{");
    return route->path[length] && strncmp(route->path, path, length) == 0 ? path + length : NULL;
}

/* `split` is NULL for a path that is not under a model. */
static bool path_matches(const td_route *route, const char *path, const td_model_path *split)
{
    td_text word;
    bool has_name;
    if (!parse_pattern(&word, &has_name, route))
        return !split && (strcmp(route->path, path) == 0 || find_tail(route, path));
    if (!split || has_name != (split->name.data != NULL))
        return false;
    return word.length ? split->word.data && !td_text_compare(word, split->word)
                       : !split->word.length;
}

/* What the Hub's clients ask for when HF_ENDPOINT lacks its /hf. */
static bool looks_like_hub(const char *path)
{
    return !td_starts_with(path, "/hf/") &&
           (td_starts_with(path, "/api/models") || td_starts_with(path, "/api/whoami") ||
            strstr(path, "/resolve/"));
}

static td_status fail_no_route(td_request *request, const td_model_path *split, td_error *err)
{
    if (!split && looks_like_hub(request->path)) {
        static const char cure[] = "the Hub's routes are under /hf; end HF_ENDPOINT with /hf";
        td_set_error_header(request, "X-Error-Message", cure); /* HEAD gets no body */
        return td_fail(err, TD_ROUTE_NOT_FOUND, "%s", cure);
    }
    td_buffer paths = {0};
    for (const td_route *route = request->service->routes; route->method; route++)
        if ((!split || td_starts_with(route->path, model_pattern)) &&
            (!route[1].method || strcmp(route[1].path, route->path) != 0))
            td_buffer_printf(&paths, "%s%s", paths.length ? ", " : "", route->path);
    td_status status = td_fail(err, TD_ROUTE_NOT_FOUND, "nothing is at %.200s; the routes are %s",
                               request->path, td_buffer_text(&paths));
    td_buffer_free(&paths);
    return status;
}

static const td_route *find_route(td_request *request, const td_model_path *split, td_error *err)
{
    const char *method = strcmp(request->method, "HEAD") == 0 ? "GET" : request->method;
    const td_route *other = NULL;
    for (const td_route *route = request->service->routes; route->method; route++) {
        if (!path_matches(route, request->path, split))
            continue;
        if (strcmp(route->method, method) == 0)
            return request->route = route;
        other = route;
    }
    if (!other) {
        fail_no_route(request, split, err);
        return NULL;
    }
    const char *allowed = strcmp(other->method, "GET") == 0 ? "GET, HEAD" : other->method;
    td_set_error_header(request, MHD_HTTP_HEADER_ALLOW, allowed);
    err->code = td_fail(err, TD_METHOD_NOT_ALLOWED, "%s does not take %.20s; use %s", other->path,
                        request->method, other->method);
    return NULL;
}

/* A request that runs again after a rescan is checked again, since a reload may have come. */
static td_status check_token(td_request *request, td_error *err)
{
    td_access *access = &request->service->access;
    td_text bearer = td_request_bearer(request);
    td_token_unref(request->token);
    request->token = NULL;
    if (request->is_s3 && access->needs_token && !bearer.data)
        return td_sigv4_check(request, time(NULL), err);
    return td_access_check_token(&request->token, access, bearer, err);
}

/* The one place where a request gets its catalog, and so where a token's scope is enforced. */
static td_status hold_snapshot(td_request *request, td_error *err)
{
    td_snapshot_unref(request->snapshot);
    TD_TRY(td_catalog_snapshot(&request->snapshot, request->service->catalog, FIRST_SCAN_WAIT_MS,
                               err));
    return td_token_restrict(&request->snapshot, request->token, err);
}

static td_status run_fixed_route(td_request *request, td_error *err)
{
    const td_route *route = request->route;
    if (route->flags & TD_ROUTE_ALL_MODELS && td_token_is_scoped(request->token))
        return td_fail(err, TD_FORBIDDEN, "%s needs a token that has no models=", route->path);
    const char *tail = find_tail(route, request->path);
    if (tail)
        TD_TRY(td_percent_decode(&request->name, &request->arena, td_text_of(tail), err));
    TD_TRY(td_request_read_params(request, err));
    if (route->flags & TD_ROUTE_CATALOG)
        TD_TRY(hold_snapshot(request, err));
    return route->handle(request, err);
}

static td_status try_fixed_route(td_request *request, td_error *err)
{
    const td_route *route = find_route(request, NULL, err);
    if (!route || !(route->flags & TD_ROUTE_PUBLIC))
        TD_TRY(check_token(request, err));
    if (!route)
        return err->code;
    return run_fixed_route(request, err);
}

/* A path in S3 is "/", "/BUCKET[/]" or "/BUCKET/KEY". All but the last are the bucket's route. */
static td_status try_s3_route(td_request *request, td_error *err)
{
    td_text bucket, key = td_text_of(request->path + (request->path[0] == '/'));
    td_text_next(&bucket, &key, '/');
    const char *pattern = key.length ? "/" TD_S3_BUCKET "/{path}" : "/" TD_S3_BUCKET;
    for (request->route = request->service->routes; strcmp(request->route->path, pattern) != 0;)
        request->route++;
    TD_TRY(check_token(request, err));
    if (strcmp(request->method, "GET") != 0 && strcmp(request->method, "HEAD") != 0)
        return td_s3_fail(request, err, TD_S3_ACCESS_DENIED,
                          "this server is read-only; add a version with `tensord publish`");
    if (!td_text_is(bucket, TD_S3_BUCKET) && strcmp(request->path, "/") != 0)
        return td_s3_fail(request, err, TD_S3_NO_SUCH_BUCKET,
                          "there is no bucket '%.*s'; use s3://" TD_S3_BUCKET
                          "/REPO/, in path style",
                          TD_SHOW(bucket));
    return run_fixed_route(request, err);
}

static td_status fail_revision(const td_model *model, td_text wanted, td_error *err)
{
    if (wanted.length == TD_TAG_DIGITS)
        return td_fail(err, TD_MODEL_CHANGED,
                       "its revision is now %s, not '%.*s'; start over with the new one",
                       model->revision, TD_SHOW(wanted));
    /* It never was a revision. The Hub's clients give that name to tags, commits and dtypes. */
    return td_fail(err, TD_MODEL_CHANGED,
                   "its revision is %s, not '%.*s'. Here `revision` only checks that a model is "
                   "unchanged; to choose a version, name the model as ORG/NAME@TAG or "
                   "ORG/NAME@COMMIT, and to convert it, give `dtype`",
                   model->revision, TD_SHOW(wanted));
}

static td_status run_on_model(td_request *request, const td_route *route, td_error *err)
{
    const td_model *model = request->model;
    td_text revision = td_request_param(request, "revision");
    if (revision.data && !td_text_is(revision, model->revision))
        return fail_revision(model, revision, err);
    if (model->code != TD_OK && !(route->flags & TD_ROUTE_BROKEN_OK))
        return td_fail(err, model->code, "%s", model->message);
    return route->handle(request, err);
}

static td_status fail_if_changed(const td_model *model, td_error *err)
{
    td_error cause;
    return td_model_verify(model, &cause) == TD_STALE_FILE ? (*err = cause).code : TD_OK;
}

/* No response, not even an error, may describe files that have changed. But a broken model that is
 * still changing after a rescan is a download under way, and its error says more than a 409. */
static td_status run_on_current_model(td_request *request, const td_route *route, td_error *err)
{
    const td_model *model = request->model;
    bool lazy = route->flags & TD_ROUTE_CHECKS_FILES && model->code == TD_OK &&
                !td_request_param(request, "revision").data;
    if (!lazy && !(request->rescanned && model->code != TD_OK))
        TD_TRY(fail_if_changed(model, err));
    td_status status = run_on_model(request, route, err);
    if (lazy && status != TD_OK)
        TD_TRY(fail_if_changed(model, err));
    return status;
}

static td_status try_model_route(td_request *request, td_error *err)
{
    TD_TRY(check_token(request, err));
    TD_TRY(hold_snapshot(request, err));

    td_model_path split;
    TD_TRY(td_split_model_path(&split, request->path + strlen(models_prefix), request->snapshot,
                               !request->rescanned, is_route_word, request->service->routes,
                               &request->arena, err));
    const td_route *route = find_route(request, &split, err);
    if (!route)
        return err->code;
    TD_TRY(td_request_read_params(request, err));
    request->model = td_model_ref(split.model);
    request->name = split.name;
    if (run_on_current_model(request, route, err) != TD_OK)
        return td_error_context(err, "model '%.300s'", request->model->id);
    return TD_OK;
}

static td_status try_route(td_request *request, td_error *err)
{
    if (request->is_s3)
        return try_s3_route(request, err);
    return td_starts_with(request->path, models_prefix) ? try_model_route(request, err)
                                                        : try_fixed_route(request, err);
}

static td_status scan_again(const td_request *request, td_error *err)
{
    td_catalog *catalog = request->service->catalog;
    td_status status =
        request->rescanned ? td_catalog_rescan(catalog, err) : td_catalog_update(catalog, err);
    if (status == TD_OK || !td_token_is_scoped(request->token))
        return status;
    td_log_warning("the scan failed: %s", err->message); /* which may name any served file */
    return td_fail(err, status, "its files have changed, and the scan failed; try again");
}

static td_status run_route(td_request *request, td_error *err)
{
    if (td_is_preflight(request))
        return td_respond(request, MHD_HTTP_NO_CONTENT,
                          MHD_create_response_from_buffer(0, NULL, MHD_RESPMEM_PERSISTENT), err);
    td_status status = try_route(request, err);
    /* A file has changed. Events usually say where; if they do not, everything is scanned. */
    for (int attempt = 0; attempt < 2 && status == TD_STALE_FILE; attempt++) {
        td_request_drop_plans(request);
        td_admission_release(&request->service->admission, &request->ticket, request->body.length);
        td_model_unref(request->model);
        request->model = NULL;
        td_buffer_free(&request->headers);
        td_buffer_free(&request->error_headers);
        request->rescanned = attempt > 0;
        TD_TRY(scan_again(request, err));
        status = try_route(request, err);
    }
    return status;
}

/* A server must accept the absolute form, http://host/path: see RFC 9112, section 3.2.2. */
static void split_target(td_request *request)
{
    const char *target = request->path;
    if (strncasecmp(target, "http://", strlen("http://")) != 0 &&
        strncasecmp(target, "https://", strlen("https://")) != 0)
        return;
    const char *host = strchr(target, '/') + 2, *path = strchrnul(host, '/');
    request->authority = td_arena_text(&request->arena, host, (size_t)(path - host));
    request->path = *path ? path : "/";
}

void td_read_target(td_request *request)
{
    split_target(request);
    request->is_s3 = td_is_s3_request(request);
}

static td_status check_host(const td_request *request, td_error *err)
{
    const td_access *access = &request->service->access;
    TD_TRY(td_access_check_host(access, request->authority, err));
    return td_access_check_host(access, td_request_header(request, MHD_HTTP_HEADER_HOST), err);
}

void td_route_request(td_request *request)
{
    td_file_begin_request();
    td_error err = {0};
    td_status status = check_host(request, &err);
    if (status == TD_OK && strcmp(request->path, models_prefix) == 0)
        request->path = "/models";
    if (status == TD_OK)
        status = run_route(request, &err);
    if (status == TD_IO_ERROR)
        td_log_error("%s", err.message);
    if (status != TD_OK)
        td_respond_error(request, &err);
    td_snapshot_unref(request->snapshot);
    request->snapshot = NULL;
    td_buffer_free(&request->body);
    if (request->streamed)
        return;
    uint64_t text_bytes = request->text_memory ? request->response_bytes : 0;
    td_request_drop_plans(request);
    td_admission_release(&request->service->admission, &request->ticket, text_bytes);
}
