#include "server/http/clients.h"

#include <inttypes.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/util.h"

enum { MAX_SPARE = 256, SPARE_MS = 2000, NEW_MS = 1000, PHASE_BITS = 2 };

void td_clients_init(td_clients *clients, const td_config *config)
{
    struct rlimit files = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    uint64_t sockets = files.rlim_cur / 4 * 3, spare = td_min(sockets / 4, MAX_SPARE);
    *clients = (td_clients){config, td_min(config->max_connections, sockets - spare), spare,
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    if (clients->max_regular < config->max_connections)
        td_log_warning("taking only %" PRIu64 " connections, since %ju files may be open; raise "
                       "`ulimit -Hn` for more",
                       clients->max_regular, (uintmax_t)files.rlim_cur);
}

static bool has_room(const td_clients *clients)
{
    return clients->open - clients->spare < clients->max_regular;
}

td_client *td_clients_add(td_clients *clients, int socket)
{
    td_client *client = malloc(sizeof *client);
    if (!client)
        return NULL;
    pthread_mutex_lock(&clients->lock);
    *client = (td_client){socket, !has_room(clients), .next = clients->all, .link = &clients->all};
    if (client->next)
        client->next->link = &client->next;
    clients->all = client;
    clients->open++;
    clients->spare += client->is_spare;
    td_client_enters(clients, client, TD_PHASE_NEW);
    pthread_mutex_unlock(&clients->lock);
    return client;
}

void td_clients_remove(td_clients *clients, td_client *client)
{
    if (!client)
        return;
    pthread_mutex_lock(&clients->lock);
    *client->link = client->next;
    if (client->next)
        client->next->link = client->link;
    clients->open--;
    clients->spare -= client->is_spare;
    pthread_mutex_unlock(&clients->lock);
    td_buffer_free(&client->target);
    free(client);
}

void td_client_enters(td_clients *clients, td_client *client, td_phase phase)
{
    atomic_store_explicit(&client->phase, td_now_ms() << PHASE_BITS | phase, memory_order_relaxed);
    if (phase != TD_PHASE_ANSWERED || !client->is_spare)
        return;
    pthread_mutex_lock(&clients->lock);
    client->is_spare = !has_room(clients);
    clients->spare -= !client->is_spare;
    pthread_mutex_unlock(&clients->lock);
}

void td_client_cut(td_client *client)
{
    client->is_cut = true;
    shutdown(client->socket, SHUT_RDWR);
}

static struct tcp_info tcp_info_of(const td_client *client)
{
    struct tcp_info info = {0};
    getsockopt(client->socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

uint64_t td_client_delivered(const td_client *client)
{
    return tcp_info_of(client).tcpi_bytes_acked;
}

static td_phase read_phase(uint64_t *age_ms, const td_client *client, uint64_t now)
{
    uint64_t word = client->phase;
    *age_ms = now - td_min(word >> PHASE_BITS, now);
    return (td_phase)(word % (1 << PHASE_BITS));
}

/* How long no byte has moved while it was the client's turn to move one. */
static uint64_t measure_silence(td_client *client, td_phase phase, uint64_t now)
{
    struct tcp_info info = tcp_info_of(client);
    bool asking = phase == TD_PHASE_ASKING;
    uint64_t moved = asking ? info.tcpi_bytes_received : info.tcpi_bytes_acked;
    if (moved != client->moved || !(asking || info.tcpi_notsent_bytes || info.tcpi_unacked))
        client->moved_at_ms = now;
    client->moved = moved;
    return now - client->moved_at_ms;
}

static bool is_late(td_client *client, const td_config *config, uint64_t now)
{
    uint64_t age_ms, idle_ms = client->is_spare ? SPARE_MS : config->idle_timeout * 1000;
    td_phase phase = read_phase(&age_ms, client, now);
    bool is_idle = phase == TD_PHASE_NEW || phase == TD_PHASE_BETWEEN;
    uint64_t silent_ms = is_idle ? age_ms : td_min(measure_silence(client, phase, now), age_ms);
    client->stalled_ms = is_idle ? 0 : silent_ms;
    return silent_ms > idle_ms ||
           (phase == TD_PHASE_ASKING &&
            age_ms > (client->is_spare ? SPARE_MS : config->request_timeout * 1000));
}

void td_clients_sweep(td_clients *clients)
{
    pthread_mutex_lock(&clients->lock);
    uint64_t now = td_now_ms();
    for (td_client *client = clients->all; client; client = client->next)
        if (!client->is_cut && is_late(client, clients->config, now)) {
            clients->timed_out++;
            td_client_cut(client);
        }
    pthread_mutex_unlock(&clients->lock);
}

uint64_t td_clients_busy(td_clients *clients)
{
    uint64_t count = 0, age_ms, now = td_now_ms();
    pthread_mutex_lock(&clients->lock);
    for (const td_client *client = clients->all; client; client = client->next) {
        td_phase phase = read_phase(&age_ms, client, now);
        count += phase == TD_PHASE_NEW ? age_ms < NEW_MS : phase != TD_PHASE_BETWEEN;
    }
    pthread_mutex_unlock(&clients->lock);
    return count;
}
