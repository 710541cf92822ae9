/* Runs a route's own handler on one model, without a connection. The input is "word[/name][?query]"
 * or, with FUZZ_BATCH, the body of a batch. The linker's --wrap gives this file the calls that
 * would need a connection: reading the query, and sending the planned view. */
#include "core/base/util.h"
#include "core/formats/import.h"
#include "core/json/parse.h"
#include "server/http/send.h"
#include "server/routes/routes.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_READ_BYTES = 256 * 1024, PARTS = 5 };

static const char *const get_routes[] = {"tensors", "tensors/{name}", "info/{name}",
                                         "export",  "files/{path}",   "metadata"};

static td_buffer query; /* td_param, still encoded */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*): the linker's names. */
int __wrap_MHD_get_connection_values(struct MHD_Connection *mhd, enum MHD_ValueKind kind,
                                     MHD_KeyValueIterator visit, void *context);
td_status __wrap_td_send(td_request *request, td_body body, td_error *err);
td_status __wrap_td_send_file(td_request *request, const td_file *file, const char *tag,
                              td_error *err);
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*) */

int __wrap_MHD_get_connection_values(struct MHD_Connection *mhd, enum MHD_ValueKind kind,
                                     MHD_KeyValueIterator visit, void *context)
{
    (void)mhd;
    const td_param *params = TD_ITEMS(&query, td_param);
    for (size_t i = 0; visit && i < TD_ITEM_COUNT(&query, td_param); i++)
        visit(context, kind, params[i].key.data, params[i].value.data);
    return (int)TD_ITEM_COUNT(&query, td_param);
}

static void split_query(char *text)
{
    td_buffer_truncate(&query, 0);
    for (char *value; (value = strsep(&text, "&"));) {
        const char *key = strsep(&value, "=");
        td_buffer_append(&query, &(td_param){.key.data = key, .value.data = value},
                         sizeof(td_param));
    }
}

static size_t entries_in(const td_buffer *batch)
{
    json_t *body;
    td_error err;
    td_text text = td_text_in(batch);
    REQUIRE(td_json_parse(&body, NULL, text, JSON_ALLOW_NUL, SIZE_MAX, &err) == TD_OK && body);
    size_t count = json_array_size(json_object_get(body, "tensors"));
    json_decref(body);
    return count;
}

/* An export or a batch is a sound model, and a batch has a tensor for each entry. */
static void check_container(const td_buffer *bytes, const td_request *request)
{
    td_file file = fuzz_file(bytes->data, bytes->length);
    td_table *table;
    td_error err;
    REQUIRE(td_table_read(&table, &file, NULL, &err) == TD_OK && table->code == TD_OK);
    REQUIRE(!request->body.length || table->tensor_count == entries_in(&request->body));
    td_table_unref(table);
}

/* What was planned can be read, and is the same whole as in parts taken backwards. */
static void check_view(const td_view *view, td_request *request)
{
    td_buffer whole = {0}, parts = {0};
    td_error err;
    size_t length = td_min(view->length, MAX_READ_BYTES);
    REQUIRE(td_buffer_extend(&whole, length) && td_buffer_extend(&parts, length));
    REQUIRE(td_view_read(whole.data, view, &request->reader, 0, length, &err) == TD_OK);
    for (size_t part = PARTS; part-- > 0;) {
        size_t at = length * part / PARTS, end = length * (part + 1) / PARTS;
        REQUIRE(td_view_read(parts.data + at, view, &request->reader, at, end - at, &err) == TD_OK);
    }
    REQUIRE(memcmp(whole.data, parts.data, length) == 0);
    if (!request->name.data && length == view->length)
        check_container(&whole, request);
    td_buffer_free(&whole);
    td_buffer_free(&parts);
}

td_status __wrap_td_send(td_request *request, td_body body, td_error *err)
{
    char tag[TD_TAG_DIGITS + 1];
    REQUIRE(td_view_tag(tag, body.view, request->model->revision, err) == TD_OK);
    check_view(body.view, request);
    return TD_OK;
}

td_status __wrap_td_send_file(td_request *request, const td_file *file, const char *tag,
                              td_error *err)
{
    (void)request, (void)tag;
    return td_file_verify(file, err);
}

static const td_route *route_at(const char *tail)
{
    static const char head[] = "/models/{id}/";
    const td_route *route = td_routes;
    while (!td_starts_with(route->path, head) || strcmp(route->path + strlen(head), tail) != 0)
        REQUIRE((++route)->method);
    return route;
}

static void fill_get(td_request *request, char *text)
{
    char *name = strsep(&text, "?"), *word = strsep(&name, "/");
    split_query(text);
    if (name)
        request->name = td_text_of(name);
    for (size_t i = 0; i < TD_COUNT(get_routes); i++) {
        size_t length = strcspn(get_routes[i], "/");
        if (td_text_is((td_text){get_routes[i], length}, word) && !get_routes[i][length] == !name)
            request->route = route_at(get_routes[i]);
    }
}

static void run(td_request *request)
{
    td_error err = {0};
    td_status status = td_request_read_params(request, &err);
    if (status == TD_OK)
        status = request->route->handle(request, &err);
    if (status != TD_OK)
        fuzz_require_refusal(status, &err);
    for (size_t i = 0; i < request->headers.length; i++)
        REQUIRE(request->headers.data[i] != '\r' && request->headers.data[i] != '\n');
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const td_config config = {.compute_dtype = TD_BF16, .buffer_memory = 1 << 30};
    td_service service = {.config = &config, .engine = *fuzz_engine()};
    td_admission_init(&service.admission, &config, service.engine.plans);
    td_connection connection = {.socket = -1};
    td_request request = {
        .service = &service, .connection = &connection, .method = FUZZ_BATCH ? "POST" : "GET"};
    td_error err;
    REQUIRE(td_snapshot_resolve(&request.model, fuzz_catalog(), td_text_of("llama"), &err) ==
            TD_OK);
    td_model_ref(request.model);
    request.snapshot = (td_snapshot *)fuzz_catalog(); /* where lora= looks */
    td_request_init(&request);
    if (FUZZ_BATCH) {
        request.route = route_at("batch");
        split_query(td_arena_printf(&request.arena, "format=%s", size % 2 ? "bpk" : "safetensors"));
        td_buffer_append(&request.body, data, size);
    } else {
        fill_get(&request, fuzz_text(&request.arena, data, size));
    }
    if (request.route)
        run(&request);
    td_request_free(&request);
    return 0;
}
