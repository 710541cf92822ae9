/* The Hub's JSON routes, under /hf/api/models. */
#include <stdio.h>
#include <strings.h>
#include <time.h>

#include "core/base/util.h"
#include "core/hub/check.h"
#include "core/json/json.h"
#include "core/model/side_json.h"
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

/* Git's ids have 40 digits, and llama.cpp skips a file whose id has fewer. */
static json_t *oid_of(const td_repo_entry *entry)
{
    return json_sprintf("%s%s", entry->tag, strlen(entry->tag) == TD_TAG_DIGITS ? "00000000" : "");
}

/* A cache names a blob by its SHA-256 if the Hub keeps it in Git LFS. */
static json_t *with_lfs(json_t *item, const char *key, const td_repo_entry *entry)
{
    enum { POINTER_BYTES_WITHOUT_SIZE = 125 };
    if (strlen(entry->tag) != TD_BLOB_DIGITS)
        return item;
    json_int_t size = (json_int_t)entry->bytes;
    int pointer = POINTER_BYTES_WITHOUT_SIZE + snprintf(NULL, 0, "%" JSON_INTEGER_FORMAT, size);
    return td_json_with(
        item, "lfs", json_pack("{sssIsi}", key, entry->tag, "size", size, "pointerSize", pointer));
}

/* Appends an item to the list that the response is. */
static td_status append_entry(api_call *q, const td_repo_entry *entry, bool expands, td_error *err)
{
    json_t *item = json_pack("{sssosIso}", "type", entry->model ? "file" : "directory", "path",
                             td_json_string(entry->path), "size", (json_int_t)entry->bytes, "oid",
                             oid_of(entry));
    item = with_lfs(item, "oid", entry);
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
            sibling = with_lfs(sibling, "sha256", entry);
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

static void mark_path(bool *wanted, const api_call *q, td_text path)
{
    const td_repo_entry *entry = td_revision_entry(q->revision, path);
    if (entry)
        wanted[entry - q->revision->entries] = true;
}

static td_status read_paths(bool *wanted, const api_call *q, const json_t *paths, td_error *err)
{
    bool is_list = json_is_array(paths);
    for (size_t i = 0; i < (is_list ? json_array_size(paths) : 1); i++) {
        const json_t *path = is_list ? json_array_get(paths, i) : paths;
        if (!json_is_string(path))
            return td_fail(err, TD_BAD_REQUEST,
                           "the body must be like {\"paths\": [\"a\", \"b\"]}");
        mark_path(wanted, q, (td_text){json_string_value(path), json_string_length(path)});
    }
    return TD_OK;
}

/* These two mark each entry that the body names. */
static td_status read_json(bool *wanted, bool *expands, api_call *q, td_error *err)
{
    td_text body = td_text_in(&q->request->body);
    json_t *root;
    TD_TRY(td_context_admit(&q->request->context, false, td_side_text_memory(body.length), err));
    if (td_side_json_parse(&root, body, "the body", err) != TD_OK)
        return err->code == TD_INVALID_MODEL ? (err->code = TD_BAD_REQUEST) : err->code;
    *expands = json_is_true(json_object_get(root, "expand"));
    td_status status = read_paths(wanted, q, json_object_get(root, "paths"), err);
    json_decref(root);
    return status;
}

static td_status read_form(bool *wanted, bool *expands, api_call *q, td_error *err)
{
    td_buffer *body = &q->request->body;
    for (size_t i = 0; i < body->length; i++)
        if (body->data[i] == '+')
            body->data[i] = ' ';
    for (td_text key, value, rest = td_text_in(body); td_text_next(&value, &rest, '&');) {
        if (!td_text_next(&key, &value, '=') || !value.data)
            continue;
        TD_TRY(td_percent_decode(&value, &q->request->arena, value, err));
        if (td_text_is(key, "paths"))
            mark_path(wanted, q, value);
        *expands |= td_text_is(key, "expand") && is_true(value.data);
    }
    return TD_OK;
}

static td_status write_paths(api_call *q, td_error *err)
{
    size_t count = q->revision->count;
    bool expands = false, *wanted = td_arena_alloc(&q->request->arena, count + 1);
    if (!wanted)
        return td_fail_memory(err);
    td_text body = td_text_trim(td_text_skip_bom(td_text_in(&q->request->body)));
    bool is_json = body.length && (body.data[0] == '{' || body.data[0] == '[');
    TD_TRY((is_json ? read_json : read_form)(wanted, &expands, q, err));
    td_buffer_puts(&q->text, "[");
    for (size_t i = 0; i < count; i++)
        if (wanted[i])
            TD_TRY(append_entry(q, &q->revision->entries[i], expands, err));
    td_buffer_puts(&q->text, "]");
    return TD_OK;
}

/* A cache does not say which of its refs are branches on the Hub, so the last group has the rest.
 */
static const struct {
    const char *key, *prefix;
} ref_groups[] = {
    {"converts", "refs/convert/"}, {"pullRequests", "refs/pr/"}, {"tags", "refs/tags/"}};

/* Appends nothing if there is no such revision. */
static td_status append_ref(api_call *q, const char *wanted, const char *prefix, const char *name,
                            td_error *err)
{
    const td_revision *revision;
    td_repo_query query = td_hub_query(&q->path, q->request);
    query.revision = td_text_of(wanted);
    td_status status = td_resolve_revision(&revision, q->path.directory, &query, err);
    if (status != TD_OK)
        return td_branch_refuse(err) == TD_MODEL_NOT_FOUND ? TD_OK : status;
    td_buffer_puts(&q->text, q->text.length && q->text.data[q->text.length - 1] == '[' ? "" : ",");
    td_json_append(&q->text, json_pack("{ss ss+ ss}", "name", name, "ref", prefix, name,
                                       "targetCommit", revision->commit));
    return td_request_admit_text(q->request, &q->text, err);
}

static td_status append_cache_refs(api_call *q, size_t group, td_error *err)
{
    const td_snapshot *snapshot = q->request->snapshot;
    const char *prefix = ref_groups[group].prefix;
    for (const td_repo *ref = NULL; (ref = td_repo_next_pin(snapshot, q->path.repo, ref));) {
        size_t its_group = 0;
        while (its_group + 1 < TD_COUNT(ref_groups) &&
               !td_starts_with(ref->pin, ref_groups[its_group].prefix))
            its_group++;
        if (its_group != group || !td_is_served_ref(snapshot, ref))
            continue;
        if (!q->request->rescanned)
            TD_TRY(td_repo_check_refs(ref->directory, err));
        const char *name = ref->pin + (td_starts_with(ref->pin, prefix) ? strlen(prefix) : 0);
        TD_TRY(append_ref(q, ref->pin, prefix, name, err));
    }
    return TD_OK;
}

static td_status write_refs(api_call *q, td_error *err)
{
    const td_repo *any = td_repo_next_pin(q->request->snapshot, q->path.repo, NULL);
    if (any && !q->request->rescanned)
        TD_TRY(td_repo_check_cache(any->directory, err));
    td_buffer_puts(&q->text, "{\"branches\":[");
    for (size_t i = 0; i < TD_BRANCH_COUNT; i++)
        TD_TRY(append_ref(q, td_branch_names[i], "refs/heads/", td_branch_names[i], err));
    for (size_t i = 0; i < TD_COUNT(ref_groups); i++) {
        td_buffer_printf(&q->text, "],\"%s\":[", ref_groups[i].key);
        TD_TRY(append_cache_refs(q, i, err));
    }
    td_buffer_puts(&q->text, "]}");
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
    if (q.path.directory)
        TD_TRY(td_hub_get_revision(&q.revision, &q.path, request, err));
    size_t topic = 0;
    while (!td_text_is(q.path.word, topics[topic].word))
        topic++;
    return td_respond_json_if(topics[topic].write(&q, err), request, &q.text, err);
}
