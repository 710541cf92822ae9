/* The Hub's JSON routes, under /hf/api/models. */
#include <strings.h>
#include <time.h>

#include "core/base/util.h"
#include "core/json/json.h"
#include "server/http/response.h"
#include "server/routes/hub.h"
#include "server/routes/routes.h"

typedef struct question {
    td_request *request;
    td_hub_path path;
    td_revision revision;
    td_buffer answer;
} question;

/* Python writes "True". The value is terminated, or absent. */
static bool is_true(const char *value)
{
    return value && (strcasecmp(value, "true") == 0 || strcmp(value, "1") == 0);
}

static bool has_flag(const question *q, const char *name)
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
    return json_pack("{ssssso}", "id", revision->commit, "title", revision->branch->name, "date",
                     date_of(revision));
}

/* Appends an item to the list that the answer is. */
static void append_entry(question *q, const td_repo_entry *entry, bool expands)
{
    json_t *item =
        json_pack("{sssosIss}", "type", entry->model ? "file" : "directory", "path",
                  td_json_string(entry->path), "size", (json_int_t)entry->bytes, "oid", entry->tag);
    if (expands)
        item = td_json_with(item, "lastCommit", describe_commit(&q->revision));
    td_buffer_puts(&q->answer, q->answer.length > 1 ? "," : "");
    td_json_append(&q->answer, item);
}

static td_status answer_info(question *q, td_error *err)
{
    (void)err;
    bool with_blobs = has_flag(q, "blobs");
    json_t *siblings = json_array();
    for (size_t i = 0; i < TD_ITEM_COUNT(&q->revision.entries, td_repo_entry); i++) {
        const td_repo_entry *entry = &TD_ITEMS(&q->revision.entries, td_repo_entry)[i];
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
                             td_json_text(q->path.repo), "sha", q->revision.commit, "lastModified",
                             date_of(&q->revision), "siblings", siblings);
    info = td_json_with(info, "gated", json_false());
    /* Older clients fail without these. */
    info = td_json_with(info, "private", json_false());
    info = td_json_with(info, "downloads", json_integer(0));
    info = td_json_with(info, "likes", json_integer(0));
    td_json_append(&q->answer, td_json_with(info, "tags", json_array()));
    return TD_OK;
}

static td_status answer_tree(question *q, td_error *err)
{
    td_text folder = q->path.path;
    folder.length -= folder.length && folder.data[folder.length - 1] == '/';
    const td_repo_entry *named = td_revision_entry(&q->revision, folder);
    if (folder.length && (!named || named->model))
        return td_hub_fail_entry(q->request, &q->path, &q->revision, "folder", err);

    bool recurses = has_flag(q, "recursive"), expands = has_flag(q, "expand");
    td_buffer_puts(&q->answer, "[");
    for (size_t i = 0; i < TD_ITEM_COUNT(&q->revision.entries, td_repo_entry); i++) {
        const td_repo_entry *entry = &TD_ITEMS(&q->revision.entries, td_repo_entry)[i];
        const char *below = entry->path;
        if (folder.length) {
            if (strncmp(below, folder.data, folder.length) != 0 || below[folder.length] != '/')
                continue;
            below += folder.length + 1;
        }
        if (recurses || !strchr(below, '/'))
            append_entry(q, entry, expands);
    }
    td_buffer_puts(&q->answer, "]");
    return TD_OK;
}

/* Marks each entry that the form names. */
static td_status read_form(bool *wanted, bool *expands, question *q, td_error *err)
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
        const td_repo_entry *entry = td_revision_entry(&q->revision, value);
        if (entry && td_text_is(key, "paths"))
            wanted[entry - TD_ITEMS(&q->revision.entries, td_repo_entry)] = true;
        *expands |= td_text_is(key, "expand") && is_true(value.data);
    }
    return TD_OK;
}

static td_status answer_paths(question *q, td_error *err)
{
    size_t count = TD_ITEM_COUNT(&q->revision.entries, td_repo_entry);
    bool expands = false, *wanted = td_arena_alloc(&q->request->arena, count + 1);
    TD_TRY(wanted ? read_form(wanted, &expands, q, err) : td_fail_memory(err));
    td_buffer_puts(&q->answer, "[");
    for (size_t i = 0; i < count; i++)
        if (wanted[i])
            append_entry(q, &TD_ITEMS(&q->revision.entries, td_repo_entry)[i], expands);
    td_buffer_puts(&q->answer, "]");
    return TD_OK;
}

static td_status answer_refs(question *q, td_error *err)
{
    json_t *branches = json_array();
    for (const td_branch *branch = td_branches; branch < td_branches + TD_BRANCH_COUNT; branch++) {
        td_revision revision;
        td_status status = td_hub_read_branch(&revision, &q->path, branch, q->request, err);
        if (status == TD_OK)
            branches = td_json_push(branches, json_pack("{ss ss+ ss}", "name", branch->name, "ref",
                                                        "refs/heads/", branch->name, "targetCommit",
                                                        revision.commit));
        td_revision_free(&revision);
        if (status != TD_OK && status != TD_MODEL_NOT_FOUND) {
            json_decref(branches);
            return status;
        }
    }
    td_json_append(&q->answer, json_pack("{so s[] s[] s[]}", "branches", branches, "tags",
                                         "converts", "pullRequests"));
    return TD_OK;
}

static td_status answer_commits(question *q, td_error *err)
{
    (void)err;
    json_t *commit = td_json_with(describe_commit(&q->revision), "message", json_string(""));
    commit = td_json_with(commit, "authors", json_array());
    td_json_append(&q->answer, td_json_push(json_array(), commit));
    return TD_OK;
}

static td_status answer_access(question *q, td_error *err)
{
    (void)err;
    td_buffer_puts(&q->answer, "{}");
    return TD_OK;
}

/* "discussions" must stay unanswered: transformers would go on to ask a public Space to convert the
 * repo, and send it the repo's name and the token. */
static const struct {
    const char *word;
    td_status (*answer)(question *q, td_error *err);
    bool is_posted;
} topics[] = {
    {"", answer_info, false},
    {"revision", answer_info, false},
    {"tree", answer_tree, false},
    {"paths-info", answer_paths, true},
    {"refs", answer_refs, false},
    {"commits", answer_commits, false},
    {"auth-check", answer_access, false},
};

td_status td_route_hub_api(td_request *request, td_error *err)
{
    const char *words[TD_COUNT(topics) + 1] = {0};
    bool is_posted = strcmp(request->method, MHD_HTTP_METHOD_POST) == 0;
    for (size_t i = 0, count = 0; i < TD_COUNT(topics); i++)
        if (topics[i].is_posted == is_posted)
            words[count++] = topics[i].word;

    question q = {.request = request};
    TD_TRY(td_hub_find_repo(&q.path, request, words, err));
    if (q.path.path.length && !td_text_is(q.path.word, "tree")) /* a revision with a slash */
        q.path.revision.length += 1 + q.path.path.length;
    td_status status = td_hub_read_revision(&q.revision, &q.path, request, err);
    for (size_t i = 0; status == TD_OK && i < TD_COUNT(topics); i++)
        if (td_text_is(q.path.word, topics[i].word))
            status = topics[i].answer(&q, err);
    td_revision_free(&q.revision);
    if (status == TD_OK)
        return td_respond_json_text(request, &q.answer, err);
    td_buffer_free(&q.answer);
    return status;
}
