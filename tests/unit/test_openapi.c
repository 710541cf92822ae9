/* The built-in OpenAPI document says what the route table and the error table say. */
#include <strings.h>

#include "core/base/util.h"
#include "server/http/response.h"
#include "server/routes/embedded.h"
#include "server/routes/routes.h"
#include "tests/unit/unit.h"

enum { MAX_OPERATIONS = 128, MAX_PARAMS = 32 };

/* What the document says of one method on one path. */
typedef struct operation {
    const char *method, *path;
    const char *params[MAX_PARAMS + 1]; /* of the query; ends with NULL */
    bool is_public, can_refuse;         /* a stranger: with 401, or with 403 as S3 does */
} operation;

static json_t *document;
static operation operations[MAX_OPERATIONS];
static size_t operation_count;

static json_t *components(const char *section)
{
    return json_object_get(json_object_get(document, "components"), section);
}

static const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static void add_query_params(operation *op, const json_t *owner)
{
    const json_t *list = json_object_get(owner, "parameters");
    size_t count = 0;
    while (op->params[count])
        count++;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *param = json_array_get(list, i);
        const char *shared = strrchr(text_at(param, "$ref"), '/');
        if (shared)
            param = json_object_get(components("parameters"), shared + 1);
        assert_non_null(param);
        assert_true(count < MAX_PARAMS);
        if (strcmp(text_at(param, "in"), "query") == 0)
            op->params[count++] = text_at(param, "name");
    }
}

static void add_operations(const char *path, const json_t *item)
{
    static const char *const methods[] = {"get",    "head",  "post",    "put",
                                          "delete", "patch", "options", "trace"};
    for (size_t i = 0; i < TD_COUNT(methods); i++) {
        const json_t *own = json_object_get(item, methods[i]);
        if (!own)
            continue;
        const json_t *security = json_object_get(own, "security");
        assert_true(operation_count < MAX_OPERATIONS);
        operation *op = &operations[operation_count++];
        *op = (operation){
            .method = methods[i],
            .path = path,
            .is_public =
                !json_array_size(security ? security : json_object_get(document, "security")),
            .can_refuse = json_object_get(json_object_get(own, "responses"),
                                          td_starts_with(path, "/repos") ? "403" : "401") != NULL};
        add_query_params(op, item);
        add_query_params(op, own);
    }
}

static int read_document(void **state)
{
    (void)state;
    for (const td_embedded *file = td_embedded_files; file->path; file++)
        if (strcmp(file->path, "openapi.json") == 0)
            document =
                json_loadb(file->bytes.data, file->bytes.length, JSON_REJECT_DUPLICATES, NULL);
    json_t *paths = json_object_get(document, "paths");
    for (void *at = json_object_iter(paths); at; at = json_object_iter_next(paths, at))
        add_operations(json_object_iter_key(at), json_object_iter_value(at));
    return document ? 0 : -1;
}

static int free_document(void **state)
{
    (void)state;
    json_decref(document);
    return 0;
}

/* The document spells out the several paths that one row "/prefix/{path}" takes. */
static bool takes_path(const td_route *route, const char *path)
{
    size_t prefix = strcspn(route->path, "{");
    return strcmp(route->path + prefix, "{path}") == 0 ? strncmp(route->path, path, prefix) == 0
                                                       : strcmp(route->path, path) == 0;
}

/* The row that the router would pick, or NULL. */
static const td_route *route_of(const operation *op)
{
    const char *method = strcmp(op->method, "head") == 0 ? "get" : op->method;
    for (const td_route *route = td_routes; route->method; route++)
        if (strcasecmp(route->method, method) == 0 && takes_path(route, op->path))
            return route;
    return NULL;
}

static bool lists(const char *const *names, const char *name)
{
    while (names && *names && strcmp(*names, name) != 0)
        names++;
    return names && *names;
}

/* With a NULL `param`, whether the route is there at all. A HEAD does not stand for its GET. */
static bool is_documented(const td_route *route, const char *param)
{
    for (const operation *op = operations; op < operations + operation_count; op++)
        if (route_of(op) == route && strcasecmp(op->method, route->method) == 0 &&
            (!param || lists(op->params, param)))
            return true;
    return false;
}

static void each_route_and_parameter_is_documented(void **state)
{
    (void)state;
    for (const td_route *route = td_routes; route->method; route++) {
        if (!is_documented(route, NULL))
            fail_msg("openapi.json lacks %s %s", route->method, route->path);
        for (const char *const *param = route->params; param && *param; param++)
            if (!is_documented(route, *param))
                fail_msg("openapi.json lacks %s= of %s %s", *param, route->method, route->path);
    }
}

/* The Hub's row takes expand= without listing it, since a listed parameter cannot be repeated. */
static bool takes_param(const td_route *route, const char *param)
{
    return lists(route->params, param) || lists(route->repeats, param);
}

static void check_against_route(const operation *op, const td_route *route)
{
    for (const char *const *param = op->params; *param; param++)
        if (!takes_param(route, *param))
            fail_msg("td_routes lacks %s= of %s %s", *param, op->method, op->path);
    bool is_public = route->flags & TD_ROUTE_PUBLIC;
    if (op->is_public != is_public || op->can_refuse == is_public)
        fail_msg("%s %s needs %s token; correct its `security` and its 401", op->method, op->path,
                 is_public ? "no" : "the");
}

static void each_operation_is_a_route_with_the_same_access(void **state)
{
    (void)state;
    for (const operation *op = operations; op < operations + operation_count; op++) {
        const td_route *route = route_of(op);
        if (route)
            check_against_route(op, route);
        else
            fail_msg("td_routes lacks %s %s", op->method, op->path);
    }
}

/* The codes that all the shared responses list, as the keys of an object. */
static json_t *documented_codes(void)
{
    json_t *codes = json_object(), *responses = components("responses");
    for (void *at = json_object_iter(responses); at; at = json_object_iter_next(responses, at)) {
        const json_t *list = json_object_get(json_object_iter_value(at), "x-error-codes");
        for (size_t i = 0; i < json_array_size(list); i++)
            json_object_set_new(codes, json_string_value(json_array_get(list, i)), json_true());
    }
    return codes;
}

static void the_error_codes_are_the_programs(void **state)
{
    (void)state;
    json_t *documented = documented_codes(), *unknown = documented_codes();
    for (td_status status = TD_OK + 1; status < TD_STATUS_COUNT; status++) {
        const char *code = td_error_code(status);
        if (status != TD_BAD_SETTING && !json_object_get(documented, code)) /* only at start-up */
            fail_msg("openapi.json lacks the error code '%s'", code);
        json_object_del(unknown, code);
    }
    if (json_object_size(unknown))
        fail_msg("no error has the code '%s'", json_object_iter_key(json_object_iter(unknown)));
    json_decref(documented);
    json_decref(unknown);
}

static void the_version_is_the_programs(void **state)
{
    (void)state;
    assert_string_equal(text_at(json_object_get(document, "info"), "version"), TD_VERSION);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_route_and_parameter_is_documented),
        cmocka_unit_test(each_operation_is_a_route_with_the_same_access),
        cmocka_unit_test(the_error_codes_are_the_programs),
        cmocka_unit_test(the_version_is_the_programs),
    };
    return cmocka_run_group_tests(tests, read_document, free_document);
}
