#include "server/http/s3_error.h"

#include <stdio.h>

bool td_is_s3_request(const td_request *request)
{
    static const char bucket[] = "/" TD_S3_BUCKET;
    static const char *const marks[] = {"X-Amz-Algorithm", "AWSAccessKeyId", "list-type", NULL};
    if (td_starts_with(request->path, bucket) && strchr("/", request->path[strlen(bucket)]))
        return true;
    const char *authorization = td_request_header(request, MHD_HTTP_HEADER_AUTHORIZATION);
    if (authorization)
        return td_starts_with(authorization, "AWS");
    for (const char *const *mark = marks; *mark; mark++)
        if (MHD_lookup_connection_value(request->mhd, MHD_GET_ARGUMENT_KIND, *mark))
            return true;
    /* AWS's libraries send this even when they do not sign. */
    return td_request_header(request, "amz-sdk-invocation-id") != NULL;
}

/* ---- XML ---- */

static bool is_noncharacter(const char *c)
{
    return td_starts_with(c, "\xef\xbf\xbe") || td_starts_with(c, "\xef\xbf\xbf");
}

static bool is_forbidden(const char *c)
{
    return ((unsigned char)*c < ' ' && *c != '\t' && *c != '\n' && *c != '\r') ||
           is_noncharacter(c);
}

bool td_xml_can_hold(const char *utf8)
{
    while (*utf8 && !is_forbidden(utf8))
        utf8++;
    return !*utf8;
}

static void append_text(td_buffer *xml, const td_buffer *utf8)
{
    for (const char *c = utf8->data; c < utf8->data + utf8->length; c++) {
        const char *entity = *c == '<' ? "&lt;" : *c == '>' ? "&gt;" : *c == '&' ? "&amp;" : NULL;
        if (entity)
            td_buffer_puts(xml, entity);
        else if (is_forbidden(c))
            td_append_code_point(xml, 0xfffd);
        else if ((unsigned char)*c < ' ')
            td_buffer_printf(xml, "&#%d;", *c);
        else
            td_buffer_append(xml, c, 1);
        c += is_noncharacter(c) ? 2 : 0;
    }
}

void td_xml_element(td_buffer *xml, const char *name, td_text text)
{
    td_buffer utf8 = {0};
    td_append_utf8(&utf8, text);
    td_buffer_printf(xml, "<%s>", name);
    if (utf8.length)
        append_text(xml, &utf8);
    td_buffer_printf(xml, "</%s>", name);
    xml->failed |= utf8.failed;
    td_buffer_free(&utf8);
}

/* ---- Errors ---- */

static const struct {
    td_status status;
    unsigned http;
    const char *code;
} exact[] = {
    [TD_S3_ACCESS_DENIED] = {TD_FORBIDDEN, 403, "AccessDenied"},
    [TD_S3_BAD_HEADER] = {TD_BAD_REQUEST, 400, "AuthorizationHeaderMalformed"},
    [TD_S3_BAD_QUERY] = {TD_BAD_REQUEST, 400, "AuthorizationQueryParametersError"},
    [TD_S3_UNKNOWN_KEY] = {TD_UNAUTHORIZED, 403, "InvalidAccessKeyId"},
    [TD_S3_WRONG_SIGNATURE] = {TD_UNAUTHORIZED, 403, "SignatureDoesNotMatch"},
    [TD_S3_SKEWED_CLOCK] = {TD_UNAUTHORIZED, 403, "RequestTimeTooSkewed"},
    [TD_S3_NO_SUCH_BUCKET] = {TD_ROUTE_NOT_FOUND, 404, "NoSuchBucket"},
};

td_status td_s3_fail(td_request *request, td_error *err, td_s3_error which, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    request->s3_error = which;
    return err->code = exact[which].status;
}

static const char *code_for(unsigned *status, td_status cause)
{
    if (cause == TD_UNKNOWN_PARAMETER) /* in S3, a parameter such as ?acl names an operation */
        *status = MHD_HTTP_NOT_IMPLEMENTED;
    if (cause == TD_UNAUTHORIZED)
        *status = MHD_HTTP_FORBIDDEN;
    switch (*status) {
    case MHD_HTTP_BAD_REQUEST:
        return "InvalidArgument";
    case MHD_HTTP_FORBIDDEN:
        return "AccessDenied";
    case MHD_HTTP_NOT_FOUND:
        return "NoSuchKey";
    case MHD_HTTP_CONFLICT:
        return "OperationAborted";
    case MHD_HTTP_PRECONDITION_FAILED:
        return "PreconditionFailed";
    case MHD_HTTP_RANGE_NOT_SATISFIABLE:
        return "InvalidRange";
    case MHD_HTTP_UNPROCESSABLE_CONTENT:
        return "InvalidObjectState";
    case MHD_HTTP_NOT_IMPLEMENTED:
        return "NotImplemented";
    case MHD_HTTP_SERVICE_UNAVAILABLE:
        return cause == TD_NOT_READY ? "ServiceUnavailable" : "SlowDown";
    default:
        return "InternalError";
    }
}

unsigned td_s3_describe_error(td_buffer *xml, const td_request *request, const td_error *error,
                              unsigned status)
{
    const char *code = exact[request->s3_error].code;
    if (code)
        status = exact[request->s3_error].http;
    else
        code = code_for(&status, error->code);
    td_buffer_printf(xml, TD_XML_DECLARATION "<Error><Code>%s</Code>", code);
    td_xml_element(xml, "Message", td_text_of(error->message));
    td_buffer_puts(xml, "</Error>\n");
    return status;
}
