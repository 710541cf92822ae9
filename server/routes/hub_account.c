/* The Hub's routes that are about no one repo: who the client is, and which repos it can see. */

#include "core/hub/repo_names.h"
#include "core/json/json.h"
#include "server/http/response.h"
#include "server/routes/routes.h"

td_status td_route_hub_whoami(td_request *request, td_error *err)
{
    const char *name = request->token ? td_token_name(request->token) : "anonymous";
    // clang-format off
    json_t *user = json_pack("{ss ss ss s[] s{ss s{ss ss}}}",
        "type", "user",
        "name", name,
        "fullname", name,
        "orgs",
        "auth", "type", "access_token",
                "accessToken", "displayName", name, "role", "read");
    // clang-format on
    return td_respond_json(request, user, err);
}

/* ---- Listing repos ---- */

/* Ignoring one of these would list repos that were not asked for. */
static td_status refuse_other_filters(const td_request *request, td_error *err)
{
    static const char *const filters[] = {"filter", "pipeline_tag", "num_parameters",
                                          "apps",   "inference",    "inference_provider",
                                          NULL};
    for (const char *const *name = filters; *name; name++)
        if (MHD_lookup_connection_value(request->mhd, MHD_GET_ARGUMENT_KIND, *name))
            return td_fail(err, TD_UNKNOWN_PARAMETER,
                           "repos cannot be chosen by %s=; use search= or author=", *name);
    return TD_OK;
}

static bool is_wanted(const td_repo *repo, const td_request *request)
{
    td_text search = td_request_param(request, "search");
    td_text author = td_request_param(request, "author");
    return (!search.data || strcasestr(repo->name, search.data)) &&
           (!author.length ||
            (td_starts_with(repo->name, author.data) && repo->name[author.length] == '/'));
}

static json_t *describe(const td_repo *repo)
{
    const char *slash = strchr(repo->name, '/');
    // clang-format off
    return json_pack("{so so so sb sb si si s[]}",
        "id", td_json_string(repo->name),
        "modelId", td_json_string(repo->name),
        "author", slash ? td_json_text((td_text){repo->name, (size_t)(slash - repo->name)}) : json_null(),
        "private", false,
        "gated", false,
        "downloads", 0,
        "likes", 0,
        "tags");
    // clang-format on
}

static void append_origin(td_buffer *url, const td_request *request)
{
    const char *host = td_request_header(request, MHD_HTTP_HEADER_HOST);
    const char *scheme = td_request_header(request, "X-Forwarded-Proto");
    bool is_secure =
        request->service->config->tls_cert || (scheme && td_starts_with(scheme, "https"));
    if (host)
        td_buffer_printf(url, "%s://%s", is_secure ? "https" : "http", host);
}

/* The Hub's client follows only an absolute URL. */
static void link_to_page(td_request *request, const td_repo *first)
{
    td_buffer link = {0};
    td_buffer_puts(&link, "<");
    append_origin(&link, request);
    td_append_forwarded_prefix(&link, request);
    td_buffer_puts(&link, "/hf/api/models?cursor=");
    td_append_percent_encoded(&link, td_text_of(first->name), false);
    for (const td_param *p = request->params.list; p < request->params.list + request->params.count;
         p++) {
        if (td_text_is(p->key, "cursor"))
            continue;
        td_buffer_printf(&link, "&%s=", p->key.data);
        td_append_percent_encoded(&link, p->value, false);
    }
    td_buffer_puts(&link, ">; rel=\"next\"");
    td_set_header(request, MHD_HTTP_HEADER_LINK, td_buffer_text(&link));
    request->headers.failed |= link.failed;
    td_buffer_free(&link);
}

static td_status write_repos(td_buffer *text, td_request *request, uint64_t limit, td_error *err)
{
    td_text cursor = td_request_param(request, "cursor");
    const td_repo *repo = td_repo_seek(request->snapshot, cursor.data ? cursor : td_text_of(""));
    td_buffer_puts(text, "[");
    for (uint64_t shown = 0; repo; repo = td_repo_next(request->snapshot, repo)) {
        if (!is_wanted(repo, request))
            continue;
        if (shown == limit) {
            link_to_page(request, repo);
            break;
        }
        td_buffer_puts(text, shown++ ? ",\n" : "");
        td_json_append(text, describe(repo));
        TD_TRY(td_request_admit_text(request, text, err));
    }
    td_buffer_puts(text, "]");
    return TD_OK;
}

td_status td_route_hub_repos(td_request *request, td_error *err)
{
    TD_TRY(refuse_other_filters(request, err));
    td_text given = td_request_param(request, "limit");
    uint64_t limit = UINT64_MAX;
    if (given.data && (!td_parse_u64(&limit, given) || limit == 0))
        return td_fail(err, TD_INVALID_PARAMETER, "limit: '%.*s' is not a whole number above 0",
                       TD_SHOW(given));
    td_buffer text = {0};
    return td_respond_json_if(write_repos(&text, request, limit, err), request, &text, err);
}
