/* The open connections, and their deadlines. libmicrohttpd resets connections past its limit, so it
 * is given room for spare ones, which get one light answer each. Its timeout is not used: it misses
 * a client that sends a byte now and then, and cuts one that reads slowly from a large socket
 * buffer. The kernel's counts of bytes show what really moves. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "config/settings.h"

typedef enum td_phase {
    TD_PHASE_NEW,
    TD_PHASE_IDLE,    /* two requests */
    TD_PHASE_REQUEST, /* its request line has come */
    TD_PHASE_RESPONSE,
} td_phase;

typedef struct td_connection {
    int socket;
    atomic_bool is_spare, is_cut;
    _Atomic uint64_t phase; /* a td_phase, below the millisecond at which it began */
    td_buffer target;       /* of its latest request, if there is an access log */

    /* Written by sweeps. */
    uint64_t moved, moved_at_ms;
    _Atomic uint64_t stalled_ms; /* how long it has taken none of the bytes that wait for it */
    struct td_connection *next, **link;
} td_connection;

typedef struct td_connections {
    const td_config *config;
    uint64_t max_regular, max_spare;
    pthread_mutex_t lock;
    td_connection *all;
    _Atomic uint64_t open, spare, timed_out;
} td_connections;

/* Takes fewer connections than the config says, with a warning, if descriptors would run out. */
void td_connections_init(td_connections *connections, const td_config *config);
/* NULL without memory. It must be removed before its socket is closed. */
td_connection *td_connections_add(td_connections *connections, int socket);
void td_connections_remove(td_connections *connections, td_connection *connection);

/* A spare client becomes regular when it is answered, if there is room by then. */
void td_connection_set_phase(td_connections *connections, td_connection *connection,
                             td_phase phase);
void td_connection_cut(td_connection *connection);
/* The bytes that the client's machine has acknowledged, headers and TLS included. */
uint64_t td_connection_delivered(const td_connection *connection);

/* Notes which have stalled, and cuts those that are late. */
void td_connections_sweep(td_connections *connections);
/* How many are being answered, or are about to be: all but the idle ones. */
uint64_t td_connections_busy(td_connections *connections);
