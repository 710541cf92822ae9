/* The open connections, and their deadlines.
 *
 * libmicrohttpd resets a connection past its limit. So it is given a higher limit than ours, and
 * the "spare" connections in between get one light response each. Its timeout is not used either:
 * it misses a client that sends a byte now and then, and cuts one that reads slowly from a large
 * socket buffer. The kernel's counts of bytes show what really moves. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>
#include <time.h>

#include "config/settings.h"

typedef enum td_phase {
    TD_PHASE_NEW,
    TD_PHASE_IDLE,    /* between two requests */
    TD_PHASE_REQUEST, /* the request line has come, and the rest is being received */
    TD_PHASE_RESPONSE,
} td_phase;

typedef struct td_connection {
    int socket;
    atomic_bool is_spare, is_cut;
    _Atomic uint64_t phase; /* start_ms << 2 | td_phase */
    td_buffer target;       /* of its latest request, if there is an access log */

    /* Written by sweeps. */
    uint64_t moved, moved_at_ms;
    _Atomic uint64_t stalled_ms; /* how long the client has left waiting bytes unread */
    LIST_ENTRY(td_connection) link;
} td_connection;

typedef struct td_connections {
    const td_config *config;
    uint64_t max_regular, max_spare;
    pthread_mutex_t lock;
    LIST_HEAD(, td_connection) all;
    _Atomic uint64_t open, spare, timed_out;
} td_connections;

/* The time by which every deadline of a connection or of admission is measured. Nothing else reads
 * this clock, so a test can move it forward (tests/clock) instead of sleeping. */
static inline uint64_t td_limits_now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

/* Allows fewer connections than the config says, with a warning, if descriptors would run out. */
void td_connections_init(td_connections *connections, const td_config *config);
/* NULL when out of memory. It must be removed before its socket is closed. */
td_connection *td_connections_add(td_connections *connections, int socket);
void td_connections_remove(td_connections *connections, td_connection *connection);

/* A spare connection becomes regular when its response begins, if there is room by then. */
void td_connection_set_phase(td_connections *connections, td_connection *connection,
                             td_phase phase);
void td_connection_cut(td_connection *connection);
/* The bytes that the client's machine has acknowledged, headers and TLS included. */
uint64_t td_connection_delivered(const td_connection *connection);

/* Updates each connection's stalled_ms, and cuts those that are past a deadline. */
void td_connections_sweep(td_connections *connections);
/* How many have a request under way, or are about to: all but the idle ones. */
uint64_t td_connections_busy(td_connections *connections);
