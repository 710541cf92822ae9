/* The routes that send built-in files: the web page, and the OpenAPI document. */
#include "server/routes/embedded.h"

#include "core/base/util.h"
#include "server/http/range.h"
#include "server/http/response.h"
#include "server/routes/routes.h"

static const char policy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

static const char *content_type_of(const char *path)
{
    static const char *const types[][2] = {
        {".html", "text/html; charset=utf-8"},
        {".css", "text/css; charset=utf-8"},
        {".js", "text/javascript; charset=utf-8"},
        {".svg", "image/svg+xml"},
        {".json", "application/json"},
    };
    for (size_t i = 0; i < TD_COUNT(types); i++)
        if (td_ends_with(path, types[i][0]))
            return types[i][1];
    return "application/octet-stream";
}

static td_status send_embedded(td_request *request, const char *folder, td_text name, td_error *err)
{
    const td_embedded *file = td_embedded_files;
    while (file->path &&
           !(td_starts_with(file->path, folder) && td_text_is(name, file->path + strlen(folder))))
        file++;
    if (!file->path)
        return td_fail(err, TD_FILE_NOT_FOUND, "the page has no file '%.*s'; reload it from /",
                       TD_SHOW(name));

    const char *cached = td_request_header(request, MHD_HTTP_HEADER_IF_NONE_MATCH);
    bool unchanged = cached && td_etag_listed(cached, file->etag, true);
    td_set_header(request, MHD_HTTP_HEADER_CONTENT_TYPE, content_type_of(file->path));
    td_set_header(request, MHD_HTTP_HEADER_ETAG, file->etag);
    td_set_header(request, MHD_HTTP_HEADER_CACHE_CONTROL, "no-cache");
    td_set_header(request, "Content-Security-Policy", policy);
    td_set_header(request, "Referrer-Policy", "no-referrer");
    return td_respond(request, unchanged ? MHD_HTTP_NOT_MODIFIED : MHD_HTTP_OK,
                      MHD_create_response_from_buffer(file->bytes.length, (void *)file->bytes.data,
                                                      MHD_RESPMEM_PERSISTENT),
                      err);
}

td_status td_route_home(td_request *request, td_error *err)
{
    return send_embedded(request, "web/", td_text_of("index.html"), err);
}

td_status td_route_web_file(td_request *request, td_error *err)
{
    return send_embedded(request, "web/", request->name, err);
}

td_status td_route_openapi(td_request *request, td_error *err)
{
    return send_embedded(request, "", td_text_of("openapi.json"), err);
}
