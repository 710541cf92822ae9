#include "server/http/server.h"

#include <stdlib.h>
#include <unistd.h>

#include "server/http/reply.h"
#include "server/http/router.h"

enum {
    STACK_BYTES = 1024 * 1024, /* jansson recurses 2,048 levels before it refuses a body */
    LARGEST_BODY = 1024 * 1024,
    /* A client that is cut off while it sends never reads why, so this much is heard out. */
    LARGEST_DRAINED = 64 * LARGEST_BODY,
};

struct td_server {
    td_service *service;
    struct MHD_Daemon *daemon;
    int socket;
    bool owns_socket; /* libmicrohttpd does, until it is quiesced */
    atomic_uint under_way;
};

/* Decoding is left to the router: once %2F is a slash, or %00 has ended the text, it is too late.
 */
static size_t keep_escapes(void *context, struct MHD_Connection *connection, char *text)
{
    (void)context, (void)connection;
    return strlen(text);
}

static enum MHD_Result queue(td_request *request)
{
    return request->response
               ? MHD_queue_response(request->connection, request->status, request->response)
               : MHD_NO;
}

static enum MHD_Result refuse_body(td_request *request)
{
    td_error err;
    err.code = request->body.failed
                   ? td_fail_memory(&err)
                   : td_fail(&err, TD_BODY_TOO_LARGE,
                             "a request's body is limited to %d bytes; send several requests",
                             LARGEST_BODY);
    td_reply_error(request, &err);
    return queue(request);
}

/* Only a client that is let in gets memory for its body. */
static enum MHD_Result receive_body(td_request *request, const char *bytes, size_t length)
{
    td_error unused;
    const char *token = td_request_header(request, MHD_HTTP_HEADER_AUTHORIZATION);
    request->body_bytes += length;
    if (request->body_bytes <= LARGEST_BODY &&
        td_access_check_token(&request->service->access, token, &unused) == TD_OK)
        td_buffer_append(&request->body, bytes, length);
    return request->body_bytes <= LARGEST_DRAINED ? MHD_YES : MHD_NO;
}

static enum MHD_Result begin_request(td_server *server, struct MHD_Connection *connection,
                                     void **state)
{
    td_request *request = *state = malloc(sizeof *request);
    if (!request)
        return MHD_NO;
    *request = (td_request){.service = server->service, .connection = connection};
    server->under_way++;

    const char *declared = td_request_header(request, MHD_HTTP_HEADER_CONTENT_LENGTH);
    bool waits_to_send = td_request_header(request, MHD_HTTP_HEADER_EXPECT) != NULL;
    uint64_t length;
    if (declared && td_parse_u64(&length, td_text_of(declared)) &&
        length > (waits_to_send ? LARGEST_BODY : LARGEST_DRAINED))
        return refuse_body(request);
    return MHD_YES; /* an answer on this first call would cost the keep-alive */
}

static enum MHD_Result on_request(void *server, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *body,
                                  size_t *body_length, void **state)
{
    (void)version;
    td_request *request = *state;
    if (!request)
        return begin_request(server, connection, state);
    if (*body_length) {
        size_t length = *body_length;
        *body_length = 0;
        return receive_body(request, body, length);
    }
    if (request->response) /* the answer was refused, as it is while the daemon stops */
        return MHD_NO;
    if (request->body_bytes > LARGEST_BODY || request->body.failed)
        return refuse_body(request);
    request->method = method;
    request->path = path;
    td_route_request(request);
    return queue(request);
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode code)
{
    (void)connection, (void)code;
    td_server *server = context;
    td_request *request = *state;
    if (!request)
        return;
    /* The request's reference has kept the response's file open for the guard until now. */
    td_guard_remove(server->service->guard, &request->transfer);
    if (request->response)
        MHD_destroy_response(request->response);
    td_model_unref(request->model);
    td_buffer_free(&request->body);
    td_buffer_free(&request->headers);
    td_buffer_free(&request->error_headers);
    td_arena_free(&request->arena);
    free(request);
    *state = NULL;
    server->under_way--;
}

td_status td_server_start(td_server **server, td_service *service, int socket, td_error *err)
{
    td_server *made = malloc(sizeof *made);
    if (!made) {
        close(socket);
        return td_fail_memory(err);
    }
    *made = (td_server){.service = service, .socket = socket};
    // clang-format off
    made->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_INTERNAL_POLLING_THREAD | MHD_USE_POLL | MHD_USE_ITC,
        0, NULL, NULL, on_request, made,
        MHD_OPTION_LISTEN_SOCKET, socket,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, made,
        MHD_OPTION_UNESCAPE_CALLBACK, keep_escapes, NULL,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)service->config->max_connections,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)service->config->idle_timeout,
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

void td_server_drain(td_server *server)
{
    server->service->draining = true;
    server->owns_socket = MHD_quiesce_daemon(server->daemon) != MHD_INVALID_SOCKET;
    shutdown(server->socket, SHUT_RDWR); /* or new clients would connect and hang */
}

unsigned td_server_requests_under_way(const td_server *server)
{
    return server->under_way;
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
