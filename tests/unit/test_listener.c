/* The options of accepted sockets, which a client cannot see. */
#include "server/http/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "tests/unit/unit.h"

enum { NAME_BYTES = 16 };

/* The socket is never connected: only the address that it is told of matters. */
static void congestion_control(char name[NAME_BYTES], const char *peer)
{
    td_address address;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (peer) {
        assert_int_equal(td_address_parse(&address, peer, &(td_error){0}), TD_OK);
        td_tune_connection(fd, (struct sockaddr *)&address.socket);
    }
    assert_int_equal(getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){NAME_BYTES}),
                     0);
    close(fd);
}

static void only_a_peer_on_loopback_gets_reno(void **state)
{
    (void)state;
    char usual[NAME_BYTES] = "", name[NAME_BYTES] = "";
    congestion_control(usual, NULL);
    congestion_control(name, "192.0.2.1:1");
    assert_string_equal(name, usual);
    congestion_control(name, "127.0.0.1:1");
    assert_string_equal(name, "reno");
    congestion_control(name, "[::ffff:127.0.0.1]:1");
    assert_string_equal(name, "reno");
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(only_a_peer_on_loopback_gets_reno)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
