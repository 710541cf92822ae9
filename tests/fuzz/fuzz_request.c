/* Routes a request for S3 or the Hub, once where no token is needed and once where one is. The
 * input is "METHOD TARGET", and then a line "Name:value" for each header. The linker's --wrap gives
 * this file the calls that would need a connection or a live catalog. */
#include <strings.h>

#include "server/routes/routes.h"
#include "tests/fuzz/fuzz.h"

static td_buffer query, headers; /* td_param */
static td_text response;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*): the linker's names. */
int __wrap_MHD_get_connection_values(struct MHD_Connection *mhd, enum MHD_ValueKind kind,
                                     MHD_KeyValueIterator visit, void *context);
const char *__wrap_MHD_lookup_connection_value(struct MHD_Connection *mhd, enum MHD_ValueKind kind,
                                               const char *name);
struct MHD_Response *__wrap_MHD_create_response_from_buffer(size_t size, void *bytes,
                                                            enum MHD_ResponseMemoryMode mode);
struct MHD_Response *__real_MHD_create_response_from_buffer(size_t size, void *bytes,
                                                            enum MHD_ResponseMemoryMode mode);
td_status __wrap_td_catalog_snapshot(td_snapshot **snapshot, td_catalog *catalog, unsigned wait_ms,
                                     td_error *err);
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*) */

int __wrap_MHD_get_connection_values(struct MHD_Connection *mhd, enum MHD_ValueKind kind,
                                     MHD_KeyValueIterator visit, void *context)
{
    (void)mhd;
    const td_buffer *list = kind == MHD_HEADER_KIND ? &headers : &query;
    const td_param *pairs = TD_ITEMS(list, td_param);
    for (size_t i = 0; visit && i < TD_ITEM_COUNT(list, td_param); i++)
        visit(context, kind, pairs[i].key.data, pairs[i].value.data);
    return (int)TD_ITEM_COUNT(list, td_param);
}

const char *__wrap_MHD_lookup_connection_value(struct MHD_Connection *mhd, enum MHD_ValueKind kind,
                                               const char *name)
{
    (void)mhd;
    const td_buffer *list = kind == MHD_HEADER_KIND ? &headers : &query;
    for (size_t i = 0; i < TD_ITEM_COUNT(list, td_param); i++)
        if (strcasecmp(TD_ITEMS(list, td_param)[i].key.data, name) == 0)
            return TD_ITEMS(list, td_param)[i].value.data;
    return NULL;
}

struct MHD_Response *__wrap_MHD_create_response_from_buffer(size_t size, void *bytes,
                                                            enum MHD_ResponseMemoryMode mode)
{
    response = (td_text){bytes, size};
    return __real_MHD_create_response_from_buffer(size, bytes, mode);
}

td_status __wrap_td_catalog_snapshot(td_snapshot **snapshot, td_catalog *catalog, unsigned wait_ms,
                                     td_error *err)
{
    (void)catalog, (void)wait_ms, (void)err;
    *snapshot = td_snapshot_ref((td_snapshot *)fuzz_catalog());
    return TD_OK;
}

static void split_pairs(td_buffer *pairs, char *text, const char *between, const char *within)
{
    td_buffer_truncate(pairs, 0);
    for (char *value; (value = strsep(&text, between));) {
        const char *key = strsep(&value, within);
        td_buffer_append(pairs, &(td_param){.key.data = key, .value.data = value},
                         sizeof(td_param));
    }
}

/* It holds only what XML can, and each element ends where it should. */
static void check_xml(td_text xml)
{
    REQUIRE(td_is_utf8(xml));
    td_text open[8], tag;
    size_t depth = 0;
    for (size_t at = 0; at < xml.length; at++)
        REQUIRE((unsigned char)xml.data[at] >= ' ' || xml.data[at] == '\n');
    td_text_next(&tag, &xml, '<');
    for (td_text piece; td_text_next(&piece, &xml, '<');) {
        REQUIRE(td_text_next(&tag, &piece, '>') && piece.data && tag.length);
        REQUIRE(!memchr(piece.data, '>', piece.length));
        if (tag.data[0] == '/') {
            REQUIRE(depth &&
                    !td_text_compare(open[--depth], (td_text){tag.data + 1, tag.length - 1}));
        } else if (tag.data[0] != '?' && tag.data[tag.length - 1] != '/') {
            REQUIRE(depth < sizeof open / sizeof *open);
            td_text_next(&open[depth++], &tag, ' ');
        }
    }
    REQUIRE(!depth);
}

static void run(const char *method, const char *target, bool needs_token)
{
    static const td_config config = {.compute_dtype = TD_BF16, .buffer_memory = 1 << 30};
    static const td_address address;
    static td_counters counters;
    td_service service = {
        .config = &config, .routes = td_routes, .engine = *fuzz_engine(), .counters = &counters};
    td_admission_init(&service.admission, &config, service.engine.plans);
    td_access_init(&service.access, &address);
    td_buffer tokens = {0};
    /* The fuzzer sees only a digest of this compared, so it cannot learn it. */
    td_text line = td_text_of("5c1f0b7e9a3d4e62b8f1 name=ci");
    REQUIRE(!needs_token || td_tokens_parse(&tokens, line, "", &(td_error){0}) == TD_OK);
    td_access_set_tokens(&service.access, &tokens);

    td_connection connection = {.socket = -1};
    td_request request = {
        .service = &service, .connection = &connection, .method = method, .path = target};
    td_request_init(&request);
    td_read_target(&request);
    if (request.is_s3 || td_starts_with(request.path, "/hf/")) {
        td_route_request(&request);
        REQUIRE(request.status != MHD_HTTP_INTERNAL_SERVER_ERROR);
        REQUIRE(!needs_token || (request.error != TD_OK && !request.token));
        if (request.is_s3 && request.response && (request.error != TD_OK || !request.name.data))
            check_xml(response);
    }
    td_request_free(&request);
    td_access_free(&service.access);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    td_arena arena = {0};
    char *rest = fuzz_text(&arena, data, size), *line = strsep(&rest, "\n");
    const char *method = strsep(&line, " "), *target = strsep(&line, "?");
    split_pairs(&query, line, "&", "=");
    split_pairs(&headers, rest, "\n", ":");
    for (int needs_token = 0; target && needs_token < 2; needs_token++)
        run(method, target, needs_token);
    td_arena_free(&arena);
    return 0;
}
