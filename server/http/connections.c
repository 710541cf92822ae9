#include "server/http/connections.h"

#include <inttypes.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "core/base/log.h"
#include "core/base/util.h"

enum { MAX_SPARE = 256, SPARE_MS = 2000, NEW_MS = 1000, PHASE_BITS = 2 };

void td_connections_init(td_connections *connections, const td_config *config)
{
    struct rlimit files = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    uint64_t sockets = files.rlim_cur / 4 * 3, spare = td_min(sockets / 4, MAX_SPARE);
    *connections = (td_connections){config, td_min(config->max_connections, sockets - spare), spare,
                                    .lock = PTHREAD_MUTEX_INITIALIZER};
    if (connections->max_regular < config->max_connections)
        td_log_warning("taking only %" PRIu64 " connections, since %ju files may be open; raise "
                       "`ulimit -Hn` for more",
                       connections->max_regular, (uintmax_t)files.rlim_cur);
}

static bool has_room(const td_connections *connections)
{
    return connections->open - connections->spare < connections->max_regular;
}

td_connection *td_connections_add(td_connections *connections, int socket)
{
    td_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return NULL;
    pthread_mutex_lock(&connections->lock);
    *connection = (td_connection){socket, .is_spare = !has_room(connections)};
    LIST_INSERT_HEAD(&connections->all, connection, link);
    connections->open++;
    connections->spare += connection->is_spare;
    td_connection_set_phase(connections, connection, TD_PHASE_NEW);
    pthread_mutex_unlock(&connections->lock);
    return connection;
}

void td_connections_remove(td_connections *connections, td_connection *connection)
{
    if (!connection)
        return;
    pthread_mutex_lock(&connections->lock);
    LIST_REMOVE(connection, link);
    connections->open--;
    connections->spare -= connection->is_spare;
    pthread_mutex_unlock(&connections->lock);
    td_buffer_free(&connection->target);
    free(connection);
}

void td_connection_set_phase(td_connections *connections, td_connection *connection, td_phase phase)
{
    atomic_store_explicit(&connection->phase, td_limits_now_ms() << PHASE_BITS | phase,
                          memory_order_relaxed);
    if (phase != TD_PHASE_RESPONSE || !connection->is_spare)
        return;
    pthread_mutex_lock(&connections->lock);
    connection->is_spare = !has_room(connections);
    connections->spare -= !connection->is_spare;
    pthread_mutex_unlock(&connections->lock);
}

void td_connection_cut(td_connection *connection)
{
    connection->is_cut = true;
    shutdown(connection->socket, SHUT_RDWR);
}

static struct tcp_info tcp_info_of(const td_connection *connection)
{
    struct tcp_info info = {0};
    getsockopt(connection->socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

uint64_t td_connection_delivered(const td_connection *connection)
{
    return tcp_info_of(connection).tcpi_bytes_acked;
}

static td_phase read_phase(uint64_t *age_ms, const td_connection *connection, uint64_t now)
{
    uint64_t word = connection->phase;
    *age_ms = now - td_min(word >> PHASE_BITS, now);
    return (td_phase)(word % (1 << PHASE_BITS));
}

/* How long the client has been expected to send or read, and has not. */
static uint64_t measure_silence(td_connection *connection, td_phase phase, uint64_t now)
{
    struct tcp_info info = tcp_info_of(connection);
    bool is_receiving = phase == TD_PHASE_REQUEST;
    uint64_t moved = is_receiving ? info.tcpi_bytes_received : info.tcpi_bytes_acked;
    if (moved != connection->moved ||
        !(is_receiving || info.tcpi_notsent_bytes || info.tcpi_unacked))
        connection->moved_at_ms = now;
    connection->moved = moved;
    return now - connection->moved_at_ms;
}

static bool is_late(td_connection *connection, const td_config *config, uint64_t now)
{
    uint64_t age_ms, idle_ms = connection->is_spare ? SPARE_MS : config->idle_timeout * 1000;
    td_phase phase = read_phase(&age_ms, connection, now);
    bool is_idle = phase == TD_PHASE_NEW || phase == TD_PHASE_IDLE;
    uint64_t silent_ms = is_idle ? age_ms : td_min(measure_silence(connection, phase, now), age_ms);
    connection->stalled_ms = is_idle ? 0 : silent_ms;
    return silent_ms > idle_ms ||
           (phase == TD_PHASE_REQUEST &&
            age_ms > (connection->is_spare ? SPARE_MS : config->request_timeout * 1000));
}

void td_connections_sweep(td_connections *connections)
{
    pthread_mutex_lock(&connections->lock);
    uint64_t now = td_limits_now_ms();
    td_connection *connection;
    LIST_FOREACH (connection, &connections->all, link)
        if (!connection->is_cut && is_late(connection, connections->config, now)) {
            connections->timed_out++;
            td_connection_cut(connection);
        }
    pthread_mutex_unlock(&connections->lock);
}

uint64_t td_connections_busy(td_connections *connections)
{
    uint64_t count = 0, age_ms, now = td_limits_now_ms();
    pthread_mutex_lock(&connections->lock);
    const td_connection *connection;
    LIST_FOREACH (connection, &connections->all, link) {
        td_phase phase = read_phase(&age_ms, connection, now);
        count += phase == TD_PHASE_NEW ? age_ms < NEW_MS : phase != TD_PHASE_IDLE;
    }
    pthread_mutex_unlock(&connections->lock);
    return count;
}
