/* The route that sends many selections as one file. Each entry of the body is turned into the query
 * that would fetch it alone, and so means exactly the same. */
#include "core/base/nearest.h"
#include "core/base/util.h"
#include "core/export/container.h"
#include "core/formats/limits.h"
#include "core/json/json.h"
#include "core/json/parse.h"
#include "server/http/send.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

enum { MAX_ENTRIES = 10 * 1000 };

#define BODY_FORM "{\"tensors\": [{\"name\": \"...\"}, ...]}"

static const char *const fields[] = {
    "name",  "as",           "slice",           "rows",        "shard", "axis",
    "dtype", "expect_shape", "expect_elements", "expect_dtype"};

typedef struct batch {
    td_view *view;
    td_request *request;
    const td_container *container;
    json_t *places;    /* each output's name, as JSON text -> the position of its entry */
    td_buffer tensors; /* td_named_output */
} batch;

static td_status check_field(const char *key, td_error *err)
{
    td_nearest nearest = {.wanted = td_text_of(key), .most = 1};
    for (size_t i = 0; i < TD_COUNT(fields); i++)
        if (strcmp(key, fields[i]) == 0)
            return TD_OK;
    for (size_t i = 0; i < TD_COUNT(fields); i++)
        td_nearest_offer(&nearest, td_text_of(fields[i]));
    return td_fail(err, TD_UNKNOWN_PARAMETER, "an entry has no field '%.100s'%s", key,
                   td_nearest_hint(&nearest));
}

/* False unless the value is an integer or an array of them. */
static bool append_integers(td_buffer *text, const json_t *value)
{
    bool is_list = json_is_array(value);
    for (size_t i = 0; i < (is_list ? json_array_size(value) : 1); i++) {
        const json_t *item = is_list ? json_array_get(value, i) : value;
        if (!json_is_integer(item))
            return false;
        td_buffer_printf(text, "%s%" JSON_INTEGER_FORMAT, i ? "," : "", json_integer_value(item));
    }
    return true;
}

static td_status read_field(td_param *param, const char *key, const json_t *value, td_arena *arena,
                            td_error *err)
{
    bool is_name = strcmp(key, "name") == 0 || strcmp(key, "as") == 0;
    bool takes_list = strcmp(key, "rows") == 0 || strcmp(key, "expect_shape") == 0;
    *param = (td_param){td_text_of(key), {json_string_value(value), json_string_length(value)}};
    if (param->value.data && (is_name || strlen(param->value.data) == param->value.length))
        return TD_OK;

    td_buffer text = {0};
    bool is_valid =
        !is_name && (takes_list || !json_is_array(value)) && append_integers(&text, value);
    if (!text.failed)
        param->value = (td_text){td_arena_text(arena, text.data, text.length), text.length};
    td_buffer_free(&text);
    if (!is_valid)
        return td_fail(err, TD_INVALID_PARAMETER, "%s must be a string%s", key,
                       takes_list ? " or an array of integers" : "");
    return param->value.data ? TD_OK : td_fail_memory(err);
}

static td_status read_entry(td_request *query, json_t *entry, td_arena *arena, td_error *err)
{
    for (void *at = json_object_iter(entry); at; at = json_object_iter_next(entry, at)) {
        const char *key = json_object_iter_key(at);
        const json_t *value = json_object_iter_value(at);
        TD_TRY(check_field(key, err));
        if (!json_is_null(value))
            TD_TRY(read_field(&query->params[query->param_count++], key, value, arena, err));
    }
    if (!td_request_param(query, "name").data)
        return td_fail(err, TD_INVALID_PARAMETER, "it needs a name, as in " BODY_FORM);
    return TD_OK;
}

static td_status claim_name(batch *b, td_text name, size_t position, td_error *err)
{
    if (name.length > TD_MAX_NAME_BYTES)
        return td_fail(err, TD_INVALID_PARAMETER, "as is limited to %d bytes", TD_MAX_NAME_BYTES);
    td_buffer key = {0}; /* escaped, since a name may hold a NUL */
    td_json_append(&key, td_json_text(name));
    const json_t *earlier = key.failed ? NULL : json_object_get(b->places, key.data);
    td_status status = TD_OK;
    if (earlier)
        status = td_fail(err, TD_INVALID_PARAMETER,
                         "tensors[%" JSON_INTEGER_FORMAT "] is also named '%.*s'; rename one with "
                         "\"as\"",
                         json_integer_value(earlier), TD_SHOW(name));
    else if (key.failed ||
             json_object_set_new(b->places, key.data, json_integer((json_int_t)position)) != 0)
        status = td_fail_memory(err);
    td_buffer_free(&key);
    return status;
}

static td_status add_entry(batch *b, json_t *entry, size_t position, td_error *err)
{
    td_request *request = b->request;
    td_param params[TD_COUNT(fields)];
    td_request query = {.service = request->service, .model = request->model, .params = params};
    TD_TRY(read_entry(&query, entry, &request->arena, err));
    query.name = td_request_param(&query, "name");

    const td_tensor *tensor;
    td_query ask;
    TD_TRY(td_find_asked_tensor(&tensor, &ask, &query, err));
    TD_TRY(td_read_device(&ask.device, request, err));
    if (ask.selector.rows.data && !ask.selector.rows.length && !ask.selector.slice.data) {
        ask.selector.rows.data = NULL; /* an empty array, which rows= cannot spell */
        ask.selector.slice = td_text_of("0:0");
    }
    td_named_output named = {.name = td_request_param(&query, "as")};
    TD_TRY(td_view_plan(&named.output, b->view, tensor, &ask, err));
    if (!named.name.data)
        named.name = td_tensor_name(named.output->tensor);
    TD_TRY(b->container->check(&named, err));
    TD_TRY(claim_name(b, named.name, position, err));
    td_buffer_append(&b->tensors, &named, sizeof named);
    return td_buffer_check(&b->tensors, err);
}

static td_status add_entries(batch *b, const json_t *body, td_error *err)
{
    const json_t *entries = json_object_get(body, "tensors");
    if (!json_is_array(entries) || json_object_size(body) != 1)
        return td_fail(err, TD_BAD_REQUEST, "the body must be " BODY_FORM " and nothing else");
    if (json_array_size(entries) > MAX_ENTRIES)
        return td_fail(err, TD_BODY_TOO_LARGE,
                       "a batch is limited to %d entries, and this has %zu; send several, or use "
                       "export with match=",
                       MAX_ENTRIES, json_array_size(entries));

    for (size_t i = 0; i < json_array_size(entries); i++) {
        json_t *entry = json_array_get(entries, i);
        const char *name = json_string_value(json_object_get(entry, "name"));
        if (add_entry(b, entry, i, err) != TD_OK)
            return name ? td_error_context(err, "tensors[%zu] ('%.200s')", i, name)
                        : td_error_context(err, "tensors[%zu]", i);
    }
    td_buffer_sort(&b->tensors, sizeof(td_named_output), b->container->order);
    td_contents contents = {.tensors = TD_ITEMS(&b->tensors, td_named_output),
                            .count = TD_ITEM_COUNT(&b->tensors, td_named_output)};
    return b->container->write(b->view, &contents, err);
}

/* Enough for any valid batch: "rows" takes 28 times its text, and an entry 248 bytes besides. */
static size_t body_budget(size_t length)
{
    return 28 * length + (3 << 20);
}

static td_status parse_body(json_t **body, td_text text, td_error *err)
{
    td_json_error error;
    TD_TRY(td_json_parse(body, &error, text, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL,
                         body_budget(text.length), err));
    if (*body)
        return TD_OK;
    if (error.failure == TD_JSON_TOO_LARGE)
        return td_fail(err, TD_BODY_TOO_LARGE,
                       "the body has too many values: a batch is limited to %d entries; send "
                       "several, or use export with match=",
                       MAX_ENTRIES);
    return td_fail(err, TD_BAD_REQUEST, "the body is not JSON (%s, at byte %zu); send " BODY_FORM,
                   error.text, error.offset);
}

static td_status plan_batch(td_view *view, td_hash *identity, const char **content_type,
                            td_request *request, td_error *err)
{
    (void)content_type;
    batch b = {.view = view, .request = request};
    TD_TRY(td_container_find(&b.container, td_request_param(request, "format"), err));

    json_t *body;
    TD_TRY(parse_body(&body, td_text_in(&request->body), err));
    b.places = json_object();
    td_status status = b.places ? add_entries(&b, body, err) : td_fail_memory(err);
    if (status == TD_OK)
        td_view_hash(identity, view);
    td_buffer_free(&b.tensors);
    json_decref(b.places);
    json_decref(body);
    return status;
}

td_status td_route_batch(td_request *request, td_error *err)
{
    return td_send_view(request, plan_batch, err);
}
