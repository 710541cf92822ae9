#include "server/http/request.h"

#include "core/base/nearest.h"
#include "server/http/router.h"

enum { MAX_PARAMS = 128 };

const char *td_request_header(const td_request *request, const char *name)
{
    return MHD_lookup_connection_value(request->mhd, MHD_HEADER_KIND, name);
}

td_status td_percent_decode(td_text *decoded, td_arena *arena, td_text encoded, td_error *err)
{
    char *text = td_arena_text(arena, encoded.data, encoded.length), *end = text;
    if (!text)
        return td_fail_memory(err);
    for (const char *at = text; at < text + encoded.length; at++) {
        if (*at != '%') {
            *end++ = *at;
            continue;
        }
        int high = td_hex_digit(at[1]), low = high < 0 ? -1 : td_hex_digit(at[2]);
        if (low < 0)
            return td_fail(err, TD_BAD_REQUEST,
                           "'%.*s' has a broken percent-escape; write a literal %% as %%25",
                           TD_SHOW(encoded));
        *end++ = (char)(high << 4 | low);
        at += 2;
    }
    *end = '\0';
    *decoded = (td_text){text, (size_t)(end - text)};
    return TD_OK;
}

static enum MHD_Result collect_param(void *context, enum MHD_ValueKind kind, const char *key,
                                     const char *value)
{
    (void)kind;
    td_request *request = context;
    if (key[0] || value) /* not the nothing between two '&' */
        request->params[request->param_count++] =
            (td_param){td_text_of(key), td_text_of(value ? value : "")};
    return MHD_YES;
}

static td_status check_known(td_text key, const char *const *known, td_error *err)
{
    for (const char *const *name = known; name && *name; name++)
        if (td_text_is(key, *name))
            return TD_OK;
    td_nearest nearest = {.wanted = key, .most = 1};
    for (const char *const *name = known; name && *name; name++)
        td_nearest_offer(&nearest, td_text_of(*name));
    return td_fail(err, TD_UNKNOWN_PARAMETER, "this route has no parameter '%.*s'%s", TD_SHOW(key),
                   nearest.count ? td_nearest_hint(&nearest) : "; it takes none");
}

td_status td_request_read_params(td_request *request, td_error *err)
{
    int count = MHD_get_connection_values(request->mhd, MHD_GET_ARGUMENT_KIND, NULL, NULL);
    request->param_count = 0;
    if (count <= 0)
        return TD_OK;
    if (count > MAX_PARAMS)
        return td_fail(err, TD_BAD_REQUEST, "a query is limited to %d parameters", MAX_PARAMS);
    request->params = td_arena_alloc(&request->arena, (size_t)count * sizeof(td_param));
    if (!request->params)
        return td_fail_memory(err);
    MHD_get_connection_values(request->mhd, MHD_GET_ARGUMENT_KIND, collect_param, request);

    for (td_param *p = request->params; p < request->params + request->param_count; p++) {
        TD_TRY(td_percent_decode(&p->key, &request->arena, p->key, err));
        TD_TRY(td_percent_decode(&p->value, &request->arena, p->value, err));
        if (check_known(p->key, request->route->params, err) != TD_OK) {
            if (request->route->flags & TD_ROUTE_HUB)
                continue;
            return err->code;
        }
        if (!td_text_is(p->key, "split") &&
            td_request_param(request, p->key.data).data != p->value.data)
            return td_fail(err, TD_INVALID_PARAMETER, "%s is given twice; give it once",
                           p->key.data);
        if (strlen(p->value.data) != p->value.length)
            return td_fail(err, TD_INVALID_PARAMETER, "%s cannot hold %%00", p->key.data);
    }
    return TD_OK;
}

td_text td_request_param(const td_request *request, const char *key)
{
    for (size_t i = 0; i < request->param_count; i++)
        if (td_text_is(request->params[i].key, key))
            return request->params[i].value;
    return (td_text){NULL, 0};
}

static void add_header(td_buffer *headers, const char *name, const char *value)
{
    td_buffer_append(headers, name, strlen(name) + 1);
    td_buffer_append(headers, value, strlen(value) + 1);
}

void td_set_header(td_request *request, const char *name, const char *value)
{
    add_header(&request->headers, name, value);
}

void td_set_error_header(td_request *request, const char *name, const char *value)
{
    add_header(&request->error_headers, name, value);
}
