#include "server/http/server.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/http/response.h"
#include "server/http/router.h"
#include "server/http/tls.h"

enum {
    STACK_BYTES = 1024 * 1024, /* jansson recurses 2,048 levels before it refuses a body */
    /* A client that is cut off while it sends never reads why. So up to this much of a body past
     * the limit is received and discarded. */
    DRAINED_BYTES = 64 * 1024 * 1024,
    MAX_FORM_BYTES = 4096, /* of a form that holds a token */
};

struct td_server {
    td_service *service;
    struct MHD_Daemon *daemon;
    int socket;
    bool owns_socket; /* libmicrohttpd does, until it is quiesced */
};

/* Turns off libmicrohttpd's percent-decoding. The router must be able to tell %2F from a slash, and
 * %00 must not end the text. */
static size_t keep_escapes(void *context, struct MHD_Connection *mhd, char *text)
{
    (void)context, (void)mhd;
    return strlen(text);
}

/* Out of descriptors, libmicrohttpd would call accept again at once, and spin. Its log is the only
 * hook on that path. */
static void pause_after_failed_accept(void *context, const char *format, va_list args)
{
    (void)context, (void)args;
    if (td_starts_with(format, "Error accepting connection"))
        nanosleep(&(struct timespec){.tv_nsec = 50L * 1000 * 1000}, NULL);
}

static td_connection *connection_of(struct MHD_Connection *mhd)
{
    return MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

static void on_connection(void *context, struct MHD_Connection *mhd, void **connection,
                          enum MHD_ConnectionNotificationCode code)
{
    td_service *service = context;
    if (code == MHD_CONNECTION_NOTIFY_CLOSED) {
        td_connections_remove(&service->connections, *connection);
        return;
    }
    int socket = MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    td_tune_connection(
        socket, MHD_get_connection_info(mhd, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr);
    if (!(*connection = td_connections_add(&service->connections, socket)))
        shutdown(socket, SHUT_RDWR);
}

static void *on_request_line(void *context, const char *target, struct MHD_Connection *mhd)
{
    td_service *service = context;
    td_connection *connection = connection_of(mhd);
    if (connection)
        td_connection_set_phase(&service->connections, connection, TD_PHASE_REQUEST);
    if (connection && service->access_log.path) {
        td_buffer_free(&connection->target);
        td_buffer_puts(&connection->target, target ? target : "");
    }
    return NULL;
}

static enum MHD_Result queue(td_request *request)
{
    if (!request->response)
        return MHD_NO;
    td_count_response(request);
    return MHD_queue_response(request->mhd, request->status, request->response);
}

static enum MHD_Result refuse_body(td_request *request)
{
    td_error err;
    err.code = request->body.failed
                   ? td_fail(&err, TD_OVERLOADED, "there is no memory for this body; try again")
                   : td_fail(&err, TD_BODY_TOO_LARGE,
                             "a request's body is limited to %" PRIu64 " bytes; send several "
                             "requests",
                             request->service->config->max_body);
    if (request->is_s3) /* it is an upload, and S3's refusal of that says more */
        td_route_request(request);
    else
        td_respond_error(request, &err);
    return queue(request);
}

static bool is_let_in(td_request *request)
{
    td_error unused;
    return request->token || td_access_check_token(&request->token, &request->service->access,
                                                   td_request_bearer(request), &unused) == TD_OK;
}

/* Only a client that is let in gets memory for more than a form. */
static enum MHD_Result receive_body(td_request *request, const char *bytes, size_t length)
{
    td_service *service = request->service;
    td_error unused;
    bool is_whole = request->body.length == request->body_bytes;
    request->body_bytes += length;
    if (request->body_bytes <= service->config->max_body && !request->body.failed && is_whole &&
        (request->body_bytes <= MAX_FORM_BYTES || is_let_in(request))) {
        td_need need = {request->body_bytes, .is_light = true};
        request->body.failed =
            need.bytes > TD_SMALL_BYTES &&
            td_admit(&service->admission, &request->ticket, need, NULL, &unused) != TD_OK;
        td_buffer_append(&request->body, bytes, length);
    }
    return request->body_bytes <= service->config->max_body + DRAINED_BYTES ? MHD_YES : MHD_NO;
}

static enum MHD_Result begin_request(td_request *request)
{
    request->service->counters->under_way++;
    td_read_target(request);
    if (request->arena.failed)
        return MHD_NO;
    const char *declared = td_request_header(request, MHD_HTTP_HEADER_CONTENT_LENGTH);
    bool waits_to_send = td_request_header(request, MHD_HTTP_HEADER_EXPECT) != NULL;
    uint64_t length;
    if (declared && td_parse_u64(&length, td_text_of(declared)) &&
        length > request->service->config->max_body + (waits_to_send ? 0 : DRAINED_BYTES))
        return refuse_body(request);
    return MHD_YES; /* responding on this first call would close the connection */
}

static enum MHD_Result on_request(void *context, struct MHD_Connection *mhd, const char *path,
                                  const char *method, const char *version, const char *body,
                                  size_t *body_length, void **state)
{
    td_service *service = context;
    td_request *request = *state;
    if (!request) {
        td_connection *connection = connection_of(mhd);
        if (!connection || !(request = *state = malloc(sizeof *request)))
            return MHD_NO;
        *request = (td_request){service, mhd, connection, method, version, .path = path};
        td_request_init(request);
        return begin_request(request);
    }
    if (*body_length) {
        size_t length = *body_length;
        *body_length = 0;
        return receive_body(request, body, length);
    }
    if (request->response) /* the response was refused, as it is while the daemon stops */
        return MHD_NO;
    td_connection_set_phase(&service->connections, request->connection, TD_PHASE_RESPONSE);
    if (request->body_bytes > service->config->max_body || request->body.failed)
        return refuse_body(request);
    td_route_request(request);
    return queue(request);
}

static void on_completed(void *context, struct MHD_Connection *mhd, void **state,
                         enum MHD_RequestTerminationCode code)
{
    (void)mhd;
    td_service *service = context;
    td_request *request = *state;
    if (!request)
        return;
    /* The request's reference has kept the response's file open for the monitor until now. */
    td_sendfile_monitor_remove(service->monitor, &request->transfer);
    td_count_request(request, code == MHD_REQUEST_TERMINATED_COMPLETED_OK);
    td_connection_set_phase(&service->connections, request->connection, TD_PHASE_IDLE);
    td_request_free(request);
    free(request);
    *state = NULL;
    service->counters->under_way--;
}

td_status td_server_start(td_server **server, td_service *service, int socket, td_error *err)
{
    td_server *made = malloc(sizeof *made);
    if (!made) {
        close(socket);
        return td_fail_memory(err);
    }
    *made = (td_server){.service = service, .socket = socket};
    const td_config *config = service->config;
    struct MHD_OptionItem tls_options[] = {
        {MHD_OPTION_HTTPS_CERT_CALLBACK, 0, td_tls_present},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, TD_TLS_PRIORITIES},
        {MHD_OPTION_END, 0, NULL},
    };
    // clang-format off
    made->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_INTERNAL_POLLING_THREAD | MHD_USE_POLL | MHD_USE_ITC |
            MHD_USE_ERROR_LOG | (config->tls_cert ? MHD_USE_TLS : 0),
        0, NULL, NULL, on_request, service,
        MHD_OPTION_EXTERNAL_LOGGER, pause_after_failed_accept, NULL,
        MHD_OPTION_LISTEN_SOCKET, socket,
        MHD_OPTION_ARRAY, config->tls_cert ? tls_options : &tls_options[2],
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, service,
        MHD_OPTION_URI_LOG_CALLBACK, on_request_line, service,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, service,
        MHD_OPTION_UNESCAPE_CALLBACK, keep_escapes, NULL,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)(service->connections.max_regular + service->connections.max_spare),
        MHD_OPTION_THREAD_STACK_SIZE, (size_t)STACK_BYTES,
        MHD_OPTION_SIGPIPE_HANDLED_BY_APP, 1,
        MHD_OPTION_END);
    // clang-format on
    if (!made->daemon) {
        free(made);
        return td_fail(err, TD_IO_ERROR,
                       "libmicrohttpd did not start; check the limits on threads "
                       "and open files");
    }
    *server = made;
    return TD_OK;
}

void td_server_drain(td_server *server, bool socket_lives_on)
{
    server->service->draining = true;
    server->owns_socket = MHD_quiesce_daemon(server->daemon) != MHD_INVALID_SOCKET;
    if (!socket_lives_on)
        shutdown(server->socket, SHUT_RDWR); /* or new clients would connect and hang */
}

void td_server_stop(td_server *server)
{
    if (!server)
        return;
    MHD_stop_daemon(server->daemon);
    if (server->owns_socket)
        close(server->socket);
    free(server);
}
