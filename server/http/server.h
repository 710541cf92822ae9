/* libmicrohttpd, with a thread for each connection: a slow disk or client delays nobody else. */
#pragma once

#include "server/http/request.h"

typedef struct td_server td_server;

/* Takes ownership of the listening socket. */
td_status td_server_start(td_server **server, td_service *service, int socket, td_error *err);
/* Stops accepting, and has open connections close after their next response. New clients are
 * refused, unless systemd keeps the socket for the next daemon. */
void td_server_drain(td_server *server, bool socket_lives_on);
/* Cuts what is left, and waits for every connection's thread. */
void td_server_stop(td_server *server);
