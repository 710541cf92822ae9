#include "server/http/listener.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <unistd.h>

#include "core/base/text.h"

static bool is_loopback_v4(const struct in_addr *address)
{
    return ntohl(address->s_addr) >> 24 == IN_LOOPBACKNET;
}

static bool is_loopback_v6(const struct in6_addr *address)
{
    return IN6_IS_ADDR_LOOPBACK(address) ||
           (IN6_IS_ADDR_V4MAPPED(address) && address->s6_addr[12] == IN_LOOPBACKNET);
}

static bool is_loopback(const struct sockaddr *name)
{
    return name->sa_family == AF_INET
               ? is_loopback_v4(&((const struct sockaddr_in *)name)->sin_addr)
               : is_loopback_v6(&((const struct sockaddr_in6 *)name)->sin6_addr);
}

bool td_is_loopback_literal(const char *host)
{
    struct in_addr v4;
    struct in6_addr v6;
    return (inet_pton(AF_INET, host, &v4) == 1 && is_loopback_v4(&v4)) ||
           (inet_pton(AF_INET6, host, &v6) == 1 && is_loopback_v6(&v6));
}

td_status td_address_parse(td_address *address, const char *text, td_error *err)
{
    *address = (td_address){0};
    const char *colon = strrchr(text, ':');
    td_text host = {text, colon ? (size_t)(colon - text) : 0};
    if (host.length >= 2 && text[0] == '[' && colon[-1] == ']')
        host = (td_text){text + 1, host.length - 2};
    uint64_t port;
    if (!colon || !td_parse_u64(&port, td_text_of(colon + 1)) || port > UINT16_MAX ||
        host.length >= sizeof address->host)
        return td_fail(err, TD_BAD_SETTING,
                       "'%.100s' is not HOST:PORT, such as 127.0.0.1:8470 or [::1]:8470", text);
    memcpy(address->host, host.data, host.length);

    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *found;
    int code = getaddrinfo(host.length ? address->host : "0.0.0.0", colon + 1, &hints, &found);
    if (code != 0)
        return td_fail(err, TD_BAD_SETTING, "cannot find the host '%s': %s", address->host,
                       gai_strerror(code));
    /* If a name has several addresses, prefer IPv4, which every client tries. */
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *at = found; at && chosen->ai_family != AF_INET; at = at->ai_next)
        if (at->ai_family == AF_INET)
            chosen = at;
    memcpy(&address->socket, chosen->ai_addr, address->length = chosen->ai_addrlen);
    freeaddrinfo(found);

    address->is_loopback = is_loopback((struct sockaddr *)&address->socket);
    return TD_OK;
}

td_status td_address_of_socket(td_address *address, int fd, td_error *err)
{
    *address = (td_address){.length = sizeof address->socket};
    if (getsockname(fd, (struct sockaddr *)&address->socket, &address->length) != 0)
        return td_fail_errno(err, errno, "cannot find the socket's address");
    address->is_loopback = is_loopback((struct sockaddr *)&address->socket);
    return TD_OK;
}

void td_address_url(char url[TD_URL_BYTES], const td_address *address, bool tls)
{
    char host[INET6_ADDRSTRLEN + 16] = "?", port[8] = "?";
    getnameinfo((const struct sockaddr *)&address->socket, address->length, host, sizeof host, port,
                sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    bool v6 = address->socket.ss_family == AF_INET6;
    snprintf(url, TD_URL_BYTES, "%s://%s%s%s:%s", tls ? "https" : "http", v6 ? "[" : "", host,
             v6 ? "]" : "", port);
}

td_status td_listen(int *fd, td_address *address, td_error *err)
{
    struct sockaddr *name = (struct sockaddr *)&address->socket;
    *fd = socket(name->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*fd >= 0 && name->sa_family == AF_INET6) /* [::] accepts IPv4 too, whatever the sysctl */
        setsockopt(*fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (*fd >= 0 && setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(*fd, name, address->length) == 0 && listen(*fd, SOMAXCONN) == 0 &&
        getsockname(*fd, name, &address->length) == 0)
        return TD_OK;

    int errnum = errno;
    if (*fd >= 0)
        close(*fd);
    char url[TD_URL_BYTES];
    td_address_url(url, address, false);
    td_fail_errno(err, errnum, "cannot listen on %s", url + strlen("http://"));
    return td_fail(err, TD_IO_ERROR, "%s; choose another address with --listen", err->message);
}

/* Loopback has no congestion to control. Where BBR is the default, it still paces a socket that
 * libmicrohttpd has corked for sendfile, to a third of its rate. Any user may choose Reno. */
void td_tune_connection(int fd, const struct sockaddr *peer)
{
    if (peer && (peer->sa_family == AF_INET || peer->sa_family == AF_INET6) && is_loopback(peer))
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", sizeof "reno");
}
