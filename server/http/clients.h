/* The open connections. libmicrohttpd resets those past its limit, and its timeout misses a client
 * that sends a byte now and then. So it is given room for spare connections, which get one light
 * answer each, and the deadlines for requests are kept here. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "config/settings.h"

enum { TD_SPARE_CONNECTIONS = 256 };

typedef struct td_client {
    int socket;
    bool is_spare;
    _Atomic uint64_t deadline_ms; /* for its request to arrive; 0 while it is being answered */
    td_buffer target;             /* of its latest request, if there is an access log */
    struct td_client *next, **link;
} td_client;

typedef struct td_clients {
    const td_config *config;
    pthread_mutex_t lock;
    td_client *all;
    _Atomic uint64_t open, spare, timed_out;
} td_clients;

void td_clients_init(td_clients *clients, const td_config *config);
/* NULL without memory. It must be removed before its socket is closed. */
td_client *td_clients_add(td_clients *clients, int socket);
void td_clients_remove(td_clients *clients, td_client *client);
/* Shuts the sockets of those that are late. */
void td_clients_sweep(td_clients *clients);

/* A connection goes round these: it waits for a request line, reads the rest, and is answered. */
void td_client_waits(td_clients *clients, td_client *client);
void td_client_sends(td_clients *clients, td_client *client);
/* A spare one becomes regular here, if there is room by now. */
void td_client_has_asked(td_clients *clients, td_client *client);
