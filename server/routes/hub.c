#include "server/routes/hub.h"

#include "core/base/nearest.h"
#include "core/json/json.h"
#include "server/http/response.h"
#include "server/routes/repo_file.h"
#include "server/routes/routes.h"

/* ---- Errors ---- */

/* Clients read a header as Latin-1, so whatever is not plain ASCII is percent-encoded. */
static void add_message_header(td_request *request, const char *message)
{
    td_buffer text = {0};
    for (const unsigned char *c = (const unsigned char *)message; *c; c++)
        td_buffer_printf(&text, *c < ' ' || *c > '~' ? "%%%02X" : "%c", *c);
    if (!text.failed)
        td_set_header(request, "X-Error-Message", text.data);
    td_buffer_free(&text);
}

/* Early versions of huggingface_hub crash on an error that is not a string, as the Hub's own are,
 * and llama.cpp prints it raw. */
static bool needs_plain_error(const td_request *request)
{
    const char *agent = td_request_header(request, MHD_HTTP_HEADER_USER_AGENT);
    return agent && (strstr(agent, "hf_hub/0.") || td_starts_with(agent, "llama-cpp"));
}

json_t *td_hub_describe_error(td_request *request, const td_error *error)
{
    add_message_header(request, error->message);
    return needs_plain_error(request) ? td_json_string(error->message)
                                      : td_error_json(error->code, error->message);
}

static td_status with_code(td_request *request, const char *code, td_status status)
{
    td_set_error_header(request, "X-Error-Code", code);
    return status;
}

/* ---- The repo ---- */

static td_text next_part(td_text *rest)
{
    td_text part;
    return td_text_next(&part, rest, '/') ? part : td_text_of("");
}

/* A ref's name may have an '@' too, but hardly before a digest. */
static td_text take_tag(td_text *revision)
{
    const char *at = memrchr(revision->data, '@', revision->length);
    size_t length = at ? (size_t)(revision->data + revision->length - at - 1) : 0;
    if (length < TD_TAG_DIGITS || strspn(at + 1, "0123456789abcdef") != length)
        return (td_text){0};
    revision->length -= 1 + length;
    return (td_text){at + 1, length};
}

static td_hub_path split(const td_request *request, unsigned repo_parts)
{
    td_text text = request->name, rest = text, last = next_part(&rest);
    if (repo_parts == 2)
        last = next_part(&rest);
    td_hub_path path = {.repo = text, .word = next_part(&rest), .path = td_text_of("")};
    if (last.length)
        path.repo.length = (size_t)(last.data - text.data) + last.length;
    path.revision = rest.data ? rest : td_text_of("");
    bool names_file = td_text_is(path.word, "resolve");
    if (!names_file && !td_text_is(path.word, "tree")) {
        path.revision.length -= rest.length && rest.data[rest.length - 1] == '/';
        return path;
    }
    size_t length = td_resolve_revision_length(request->snapshot, path.repo, path.revision);
    if (length < rest.length)
        path.path = (td_text){rest.data + length + 1, rest.length - length - 1};
    path.revision.length = length;
    if (names_file)
        path.tag = take_tag(&path.revision);
    return path;
}

td_repo_query td_hub_query(const td_hub_path *path, const td_request *request)
{
    return (td_repo_query){&request->context, request->snapshot, path->repo, path->revision,
                           .thorough = !request->rescanned};
}

/* "a/refs" may be a repo, or the refs of one: the longer name that exists wins. */
td_status td_hub_find_repo(td_hub_path *path, td_request *request, const char *const *words,
                           td_error *err)
{
    td_text missing = {0};
    for (unsigned parts = 2; parts > 0; parts--) {
        *path = split(request, parts);
        if (!td_text_is_listed(path->word, words))
            continue;
        td_repo_query query = td_hub_query(path, request);
        TD_TRY(td_resolve_repo(&path->directory, &query, err));
        if (path->directory || (td_text_is(path->word, "refs") &&
                                td_repo_next_pin(request->snapshot, path->repo, NULL)))
            return TD_OK;
        missing = path->repo;
    }
    if (missing.data)
        return with_code(request, "RepoNotFound",
                         td_repo_fail_missing(request->snapshot, missing, err));
    return td_fail(err, TD_ROUTE_NOT_FOUND,
                   "nothing is at %.200s; of the Hub, tensord serves only downloads "
                   "from model repos named name or org/name",
                   request->path);
}

/* ---- The revision ---- */

td_status td_hub_get_revision(const td_revision **revision, const td_hub_path *path,
                              td_request *request, td_error *err)
{
    td_repo_query query = td_hub_query(path, request);
    td_status status = td_resolve_revision(revision, path->directory, &query, err);
    return status == TD_MODEL_NOT_FOUND ? with_code(request, "RevisionNotFound", status) : status;
}

/* ---- The file ---- */

typedef struct suggestions {
    const td_revision *revision;
    td_text wanted; /* which may be a folder where a file was asked for, or the reverse */
} suggestions;

static bool path_at(td_text *path, const void *array, size_t index)
{
    const suggestions *s = array;
    *path = td_text_of(s->revision->entries[index].path);
    return td_text_compare(*path, s->wanted) != 0;
}

td_status td_hub_fail_entry(td_request *request, const td_hub_path *path,
                            const td_revision *revision, const char *what, td_error *err)
{
    td_nearest nearest = {.wanted = path->path, .max_count = TD_MAX_NEAREST};
    td_nearest_search(&nearest, path_at, &(suggestions){revision, path->path}, revision->count);
    /* If the error names a commit, the client caches for good that the file is missing. That would
     * be wrong for a commit of the real Hub, which may have files that our copy lacks. */
    if (!revision->is_snapshot)
        td_set_error_header(request, "X-Repo-Commit", revision->commit);
    return with_code(request, "EntryNotFound",
                     td_fail(err, TD_FILE_NOT_FOUND,
                             "repo '%.*s' has no %s '%.*s' among its sound models and well-known "
                             "side files%s",
                             TD_SHOW(path->repo), what, TD_SHOW(path->path),
                             td_nearest_hint(&nearest)));
}

/* huggingface_hub sends HEAD, downloads from where that leads, and resumes there without If-Range.
 * Our own commits pin a file already. */
static bool needs_pin(const td_request *request, const td_hub_path *path,
                      const td_revision *revision)
{
    const char *agent = td_request_header(request, MHD_HTTP_HEADER_USER_AGENT);
    bool is_pinned =
        path->tag.data || (!revision->is_snapshot && td_text_is(path->revision, revision->commit));
    return !is_pinned && strcmp(request->method, MHD_HTTP_METHOD_HEAD) == 0 && agent &&
           strstr(agent, "hf_hub/");
}

/* Most versions of the client use only the path of a Location, and need it to be absolute. */
static td_status redirect_to_pin(td_request *request, const td_hub_path *path,
                                 const td_revision *revision, const td_repo_entry *entry,
                                 td_error *err)
{
    td_buffer url = {0};
    td_append_forwarded_prefix(&url, request);
    td_buffer_puts(&url, "/hf/");
    td_append_percent_encoded(&url, path->repo, true);
    td_buffer_puts(&url, "/resolve/");
    /* Not the ref that was asked for, so that the download outlasts a move of that. */
    if (revision->pin && !revision->is_snapshot) {
        td_append_percent_encoded(&url, td_text_of(revision->pin), true);
        td_buffer_puts(&url, ":");
    }
    td_append_percent_encoded(
        &url, td_text_of(revision->is_snapshot ? revision->commit : revision->branch), true);
    td_buffer_printf(&url, "@%s/", entry->tag);
    td_append_percent_encoded(&url, path->path, true);
    td_set_header(request, MHD_HTTP_HEADER_LOCATION, td_buffer_text(&url));
    request->headers.failed |= url.failed;
    td_buffer_free(&url);
    return td_respond(request, MHD_HTTP_TEMPORARY_REDIRECT,
                      MHD_create_response_from_buffer(0, NULL, MHD_RESPMEM_PERSISTENT), err);
}

static td_status send_file(td_request *request, const td_hub_path *path,
                           const td_revision *revision, td_error *err)
{
    const td_repo_entry *entry = td_revision_entry(revision, path->path);
    if (path->tag.data && !(entry && td_text_is(path->tag, entry->tag)))
        return td_fail(err, TD_MODEL_CHANGED,
                       "'%.*s' has changed since this download began; download it again",
                       TD_SHOW(path->path));
    if (!entry || !entry->model)
        return td_hub_fail_entry(request, path, revision, "file", err);
    if (needs_pin(request, path, revision))
        return redirect_to_pin(request, path, revision, entry, err);
    td_set_header(request, "X-Repo-Commit", revision->commit);
    return td_send_repo_file(request, entry, entry->tag, err);
}

td_status td_route_hub_file(td_request *request, td_error *err)
{
    td_hub_path path;
    const td_revision *revision;
    TD_TRY(td_hub_find_repo(&path, request, (const char *const[]){"resolve", NULL}, err));
    TD_TRY(td_hub_get_revision(&revision, &path, request, err));
    return send_file(request, &path, revision, err);
}
