/* The Hub's JSON routes, under /hf/api/models. */
#include <strings.h>
#include <time.h>

#include "core/base/util.h"
#include "core/json/json.h"
#include "server/http/response.h"
#include "server/routes/hub.h"
#include "server/routes/routes.h"

typedef struct api_call {
    td_request *request;
    td_hub_path path;
    const td_revision *revision;
    td_buffer text;
} api_call;

/* Python writes "True". The value is terminated, or absent. */
static bool is_true(const char *value)
{
    return value && (strcasecmp(value, "true") == 0 || strcmp(value, "1") == 0);
}

static bool has_flag(const api_call *q, const char *name)
{
    return is_true(td_request_param(q->request, name).data);
}

static json_t *date_of(const td_revision *revision)
{
    const time_t end_of_9999 = 253402300799;
    time_t when = revision->modified < end_of_9999 ? revision->modified : end_of_9999;
    struct tm parts;
    char text[32];
    strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%S.000Z", gmtime_r(&when, &parts));
    return json_string(text);
}

static json_t *describe_commit(const td_revision *revision)
{
    return json_pack("{sssoso}", "id", revision->commit, "title", td_json_string(revision->branch),
                     "date", date_of(revision));
}

/* Appends an item to the list that the response is. */
static td_status append_entry(api_call *q, const td_repo_entry *entry, bool expands, td_error *err)
{
    json_t *item =
        json_pack("{sssosIss}", "type", entry->model ? "file" : "directory", "path",
                  td_json_string(entry->path), "size", (json_int_t)entry->bytes, "oid", entry->tag);
    if (expands)
        item = td_json_with(item, "lastCommit", describe_commit(q->revision));
    td_buffer_puts(&q->text, q->text.length > 1 ? "," : "");
    td_json_append(&q->text, item);
    return td_request_admit_text(q->request, &q->text, err);
}

static json_t *describe_pinned(const td_model *model)
{
    return model ? json_pack("{soss}", "id", td_json_string(model->id), "revision", model->revision)
                 : json_null();
}

/* Leads from a repo's commit to the routes under /models, which can send parts of tensors. */
static json_t *describe_source(const td_revision *revision)
{
    const char *dtype = revision->dtype ? td_dtypes[revision->dtype].name : NULL;
    return json_pack("{so so sb so}", "model", describe_pinned(revision->model), "lora",
                     describe_pinned(revision->adapter), "converted", revision->is_converted,
                     "dtype", td_json_string(dtype));
}

static td_status write_info(api_call *q, td_error *err)
{
    /* Each path is held once in the tree, and up to twice in the text while that grows. */
    uint64_t memory = 0;
    for (size_t i = 0; i < q->revision->count; i++)
        memory += TD_JSON_ITEM_BYTES + 3 * strlen(q->revision->entries[i].path);
    TD_TRY(td_context_admit(&q->request->context, false, memory, err));
    bool with_blobs = has_flag(q, "blobs");
    json_t *siblings = json_array();
    for (size_t i = 0; i < q->revision->count; i++) {
        const td_repo_entry *entry = &q->revision->entries[i];
        if (!entry->model)
            continue;
        json_t *sibling = json_pack("{so}", "rfilename", td_json_string(entry->path));
        if (with_blobs) {
            sibling = td_json_with(sibling, "size", json_integer((json_int_t)entry->bytes));
            sibling = td_json_with(sibling, "blobId", json_string(entry->tag));
        }
        siblings = td_json_push(siblings, sibling);
    }
    json_t *info = json_pack("{so so ss so so}", "id", td_json_text(q->path.repo), "modelId",
                             td_json_text(q->path.repo), "sha", q->revision->commit, "lastModified",
                             date_of(q->revision), "siblings", siblings);
    info = td_json_with(info, "tensord", describe_source(q->revision));
    info = td_json_with(info, "gated", json_false());
    /* Older clients fail without these. */
    info = td_json_with(info, "private", json_false());
    info = td_json_with(info, "downloads", json_integer(0));
    info = td_json_with(info, "likes", json_integer(0));
    td_json_append(&q->text, td_json_with(info, "tags", json_array()));
    return TD_OK;
}

static td_status write_tree(api_call *q, td_error *err)
{
    td_text folder = q->path.path;
    folder.length -= folder.length && folder.data[folder.length - 1] == '/';
    const td_repo_entry *named = td_revision_entry(q->revision, folder);
    if (folder.length && (!named || named->model))
        return td_hub_fail_entry(q->request, &q->path, q->revision, "folder", err);

    bool recurses = has_flag(q, "recursive"), expands = has_flag(q, "expand");
    td_buffer_puts(&q->text, "[");
    for (size_t i = 0; i < q->revision->count; i++) {
        const td_repo_entry *entry = &q->revision->entries[i];
        const char *below = entry->path;
        if (folder.length) {
            if (strncmp(below, folder.data, folder.length) != 0 || below[folder.length] != '/')
                continue;
            below += folder.length + 1;
        }
        if (recurses || !strchr(below, '/'))
            TD_TRY(append_entry(q, entry, expands, err));
    }
    td_buffer_puts(&q->text, "]");
    return TD_OK;
}

/* Marks each entry that the form names. */
static td_status read_form(bool *wanted, bool *expands, api_call *q, td_error *err)
{
    td_buffer *body = &q->request->body;
    if (td_buffer_text(body)[0] == '{')
        return td_fail(err, TD_BAD_REQUEST, "the body must be a form, such as paths=a&paths=b");
    for (size_t i = 0; i < body->length; i++)
        if (body->data[i] == '+')
            body->data[i] = ' ';
    for (td_text key, value, rest = td_text_in(body); td_text_next(&value, &rest, '&');) {
        if (!td_text_next(&key, &value, '=') || !value.data)
            continue;
        TD_TRY(td_percent_decode(&value, &q->request->arena, value, err));
        const td_repo_entry *entry = td_revision_entry(q->revision, value);
        if (entry && td_text_is(key, "paths"))
            wanted[entry - q->revision->entries] = true;
        *expands |= td_text_is(key, "expand") && is_true(value.data);
    }
    return TD_OK;
}

static td_status write_paths(api_call *q, td_error *err)
{
    size_t count = q->revision->count;
    bool expands = false, *wanted = td_arena_alloc(&q->request->arena, count + 1);
    TD_TRY(wanted ? read_form(wanted, &expands, q, err) : td_fail_memory(err));
    td_buffer_puts(&q->text, "[");
    for (size_t i = 0; i < count; i++)
        if (wanted[i])
            TD_TRY(append_entry(q, &q->revision->entries[i], expands, err));
    td_buffer_puts(&q->text, "]");
    return TD_OK;
}

static td_status write_refs(api_call *q, td_error *err)
{
    json_t *branches = json_array();
    for (size_t i = 0; i < TD_BRANCH_COUNT; i++) {
        const char *name = td_branch_names[i];
        const td_revision *revision;
        td_repo_query query = td_hub_query(&q->path, q->request);
        query.revision = td_text_of(name);
        td_status status = td_resolve_revision(&revision, q->path.directory, &query, err);
        if (status == TD_OK)
            branches =
                td_json_push(branches, json_pack("{ss ss+ ss}", "name", name, "ref", "refs/heads/",
                                                 name, "targetCommit", revision->commit));
        if (status != TD_OK && td_branch_refuse(err) != TD_MODEL_NOT_FOUND) {
            json_decref(branches);
            return status;
        }
    }
    td_json_append(&q->text, json_pack("{so s[] s[] s[]}", "branches", branches, "tags", "converts",
                                       "pullRequests"));
    return TD_OK;
}

static td_status write_commits(api_call *q, td_error *err)
{
    (void)err;
    json_t *commit = td_json_with(describe_commit(q->revision), "message", json_string(""));
    commit = td_json_with(commit, "authors", json_array());
    td_json_append(&q->text, td_json_push(json_array(), commit));
    return TD_OK;
}

static td_status write_access(api_call *q, td_error *err)
{
    (void)err;
    td_buffer_puts(&q->text, "{}");
    return TD_OK;
}

/* "discussions" must stay a 404: transformers would go on to ask a public Space to convert the
 * repo, and send it the repo's name and the token. */
static const struct {
    const char *word;
    td_status (*write)(api_call *q, td_error *err);
    bool is_posted;
} topics[] = {
    {"", write_info, false},
    {"revision", write_info, false},
    {"tree", write_tree, false},
    {"paths-info", write_paths, true},
    {"refs", write_refs, false},
    {"commits", write_commits, false},
    {"auth-check", write_access, false},
};

td_status td_route_hub_api(td_request *request, td_error *err)
{
    const char *words[TD_COUNT(topics) + 1] = {0};
    bool is_posted = strcmp(request->method, MHD_HTTP_METHOD_POST) == 0;
    for (size_t i = 0, count = 0; i < TD_COUNT(topics); i++)
        if (topics[i].is_posted == is_posted)
            words[count++] = topics[i].word;

    api_call q = {.request = request};
    TD_TRY(td_hub_find_repo(&q.path, request, words, err));
    if (q.path.path.length && !td_text_is(q.path.word, "tree")) /* a revision with a slash */
        q.path.revision.length += 1 + q.path.path.length;
    TD_TRY(td_hub_get_revision(&q.revision, &q.path, request, err));
    size_t topic = 0;
    while (!td_text_is(q.path.word, topics[topic].word))
        topic++;
    return td_respond_json_if(topics[topic].write(&q, err), request, &q.text, err);
}
