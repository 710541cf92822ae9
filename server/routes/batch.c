/* The route that sends many selections as one file. An item's fields are the parameters that would
 * fetch it alone, and are read by the same code. */
#include "core/base/nearest.h"
#include "core/base/util.h"
#include "core/export/container.h"
#include "core/formats/limits.h"
#include "core/json/json.h"
#include "core/json/parse.h"
#include "server/http/send.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

enum { MAX_ITEMS = 10 * 1000 };

#define BODY_FORM "{\"tensors\": [{\"name\": \"...\"}, ...]}"

static const char *const fields[] = {
    "name", "as",    "plane",        "slice",           "rows",         "shard",
    "axis", "dtype", "expect_shape", "expect_elements", "expect_dtype", NULL};

typedef struct batch {
    td_request *request;
    const td_container *container;
    json_t *places; /* each output's name, as JSON text -> the position of its item */
    td_buffer outputs;
} batch;

static td_status check_field(const char *key, td_error *err)
{
    if (td_text_is_listed(td_text_of(key), fields))
        return TD_OK;
    td_nearest nearest = {.wanted = td_text_of(key), .max_count = 1};
    for (const char *const *field = fields; *field; field++)
        td_nearest_offer(&nearest, td_text_of(*field));
    return td_fail(err, TD_UNKNOWN_PARAMETER, "an entry has no field '%.100s'%s", key,
                   nearest.count ? td_nearest_hint(&nearest) : "; /openapi.json lists the fields");
}

static td_status fail_type(const char *key, bool takes_list, td_error *err)
{
    return td_fail(err, TD_INVALID_PARAMETER, "%s must be a string%s", key,
                   takes_list ? " or an array of integers" : "");
}

static td_status read_rows(td_selection *selection, const json_t *list, td_arena *arena,
                           td_error *err)
{
    int64_t *rows = td_arena_alloc(arena, json_array_size(list) * sizeof *rows);
    if (!rows)
        return td_fail_memory(err);
    *selection = (td_selection){TD_SELECT_ROWS, .rows = rows, .count = json_array_size(list)};
    for (size_t i = 0; i < selection->count; i++) {
        if (!json_is_integer(json_array_get(list, i)))
            return fail_type("rows", true, err);
        rows[i] = json_integer_value(json_array_get(list, i));
    }
    return TD_OK;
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
        return fail_type(key, takes_list, err);
    return param->value.data ? TD_OK : td_fail_memory(err);
}

/* An array of rows goes into the selection, and every other field into the params. */
static td_status read_item(td_params *params, td_selection *selection, json_t *item,
                           td_arena *arena, td_error *err)
{
    for (void *at = json_object_iter(item); at; at = json_object_iter_next(item, at)) {
        const char *key = json_object_iter_key(at);
        const json_t *value = json_object_iter_value(at);
        TD_TRY(check_field(key, err));
        bool is_empty_text = json_is_string(value) && !json_string_length(value);
        if ((json_is_array(value) || is_empty_text) && strcmp(key, "rows") == 0)
            TD_TRY(read_rows(selection, value, arena, err));
        else if (!json_is_null(value))
            TD_TRY(read_field(&params->list[params->count++], key, value, arena, err));
    }
    if (!td_params_get(params, "name").data)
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

static td_status add_output(batch *b, json_t *item, size_t position, td_error *err)
{
    td_request *request = b->request;
    td_param list[TD_COUNT(fields)];
    td_params params = {list, 0};
    td_selection selection = {0};
    TD_TRY(read_item(&params, &selection, item, &request->plans, err));

    td_entry entry;
    td_query query;
    td_output output;
    TD_TRY(td_read_query(&entry, &query, request, td_params_get(&params, "name"), &params, err));
    TD_TRY(td_read_selection(&selection, request, &params, err));
    query.selection = selection;
    TD_TRY(td_output_plan(&output, &request->context, &entry, &query, err));
    if (td_params_get(&params, "as").data)
        output.name = td_params_get(&params, "as");
    TD_TRY(b->container->check(&output, err));
    TD_TRY(claim_name(b, output.name, position, err));
    td_buffer_append(&b->outputs, &output, sizeof output);
    return td_buffer_check(&b->outputs, err);
}

static td_status plan_batch(td_view *view, batch *b, const json_t *body, td_error *err)
{
    const json_t *items = json_object_get(body, "tensors");
    if (!json_is_array(items) || json_object_size(body) != 1)
        return td_fail(err, TD_BAD_REQUEST, "the body must be " BODY_FORM " and nothing else");
    if (json_array_size(items) > MAX_ITEMS)
        return td_fail(err, TD_BODY_TOO_LARGE,
                       "a batch is limited to %d entries, and this has %zu; send several, or use "
                       "export with match=",
                       MAX_ITEMS, json_array_size(items));

    for (size_t i = 0; i < json_array_size(items); i++) {
        json_t *item = json_array_get(items, i);
        const char *name = json_string_value(json_object_get(item, "name"));
        if (add_output(b, item, i, err) != TD_OK)
            return name ? td_error_context(err, "tensors[%zu] ('%.200s')", i, name)
                        : td_error_context(err, "tensors[%zu]", i);
    }
    td_contents contents = {TD_ITEMS(&b->outputs, td_output), json_array_size(items), NULL};
    return td_container_write(view, b->container, &contents, err);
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
                       MAX_ITEMS);
    return td_fail(err, TD_BAD_REQUEST, "the body is not JSON (%s, at byte %zu); send " BODY_FORM,
                   error.text, error.offset);
}

/* The tree of the body, and the plan: two 8-byte lists for rows, or a container's item for a name.
 */
static uint64_t memory_for(size_t length)
{
    uint64_t max_items = td_min(length / strlen("{\"name\":\"\"},"), MAX_ITEMS);
    return td_json_parse_max_memory(length, body_budget(length)) + 8 * length +
           max_items * td_container_memory(td_text_of(""));
}

td_status td_route_batch(td_request *request, td_error *err)
{
    batch b = {.request = request};
    td_view *view;
    json_t *body;
    td_device device;
    TD_TRY(td_container_find(&b.container, td_request_param(request, "format"), err));
    TD_TRY(td_read_device(&device, request, err));
    TD_TRY(td_view_new(&view, &request->plans, err));
    TD_TRY(td_context_admit(&request->context, false, memory_for(request->body.length), err));
    TD_TRY(parse_body(&body, td_text_in(&request->body), err));
    b.places = json_object();
    td_status status = b.places ? plan_batch(view, &b, body, err) : td_fail_memory(err);
    td_buffer_free(&b.outputs);
    json_decref(b.places);
    json_decref(body);
    return status == TD_OK ? td_send(request, (td_body){view, .device = device}, err) : status;
}
