#include "server/http/clients.h"

#include <stdlib.h>
#include <sys/socket.h>

#include "core/base/clock.h"

enum { SPARE_SECONDS = 2 };

void td_clients_init(td_clients *clients, const td_config *config)
{
    *clients = (td_clients){.config = config, .lock = PTHREAD_MUTEX_INITIALIZER};
}

static bool has_room(const td_clients *clients)
{
    return clients->open - clients->spare < clients->config->max_connections;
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
    td_client_waits(clients, client);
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

void td_clients_sweep(td_clients *clients)
{
    uint64_t now = td_now_ms();
    pthread_mutex_lock(&clients->lock);
    for (td_client *client = clients->all; client; client = client->next) {
        uint64_t deadline = client->deadline_ms;
        if (deadline && deadline < now &&
            atomic_compare_exchange_strong(&client->deadline_ms, &deadline, 0)) {
            shutdown(client->socket, SHUT_RDWR);
            clients->timed_out++;
        }
    }
    pthread_mutex_unlock(&clients->lock);
}

static void allow(td_client *client, uint64_t seconds)
{
    client->deadline_ms = td_now_ms() + (client->is_spare ? SPARE_SECONDS : seconds) * 1000;
}

void td_client_waits(td_clients *clients, td_client *client)
{
    allow(client, clients->config->idle_timeout);
}

void td_client_sends(td_clients *clients, td_client *client)
{
    allow(client, clients->config->request_timeout);
}

void td_client_has_asked(td_clients *clients, td_client *client)
{
    client->deadline_ms = 0;
    if (!client->is_spare)
        return;
    pthread_mutex_lock(&clients->lock);
    client->is_spare = !has_room(clients);
    clients->spare -= !client->is_spare;
    pthread_mutex_unlock(&clients->lock);
}
