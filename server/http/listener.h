/* The listening socket. */
#pragma once

#include <netdb.h>
#include <stdbool.h>
#include <sys/socket.h>

#include "core/base/error.h"

typedef struct td_address {
    struct sockaddr_storage socket;
    socklen_t length;
    char host[256]; /* as it was given */
    bool is_loopback;
} td_address;

/* Parses HOST:PORT, [IPv6]:PORT or :PORT. Fails with TD_BAD_SETTING. */
td_status td_address_parse(td_address *address, const char *text, td_error *err);
td_status td_address_of_socket(td_address *address, int fd, td_error *err);
/* Whether the text is a numeric address on loopback. */
bool td_is_loopback_literal(const char *host);

enum { TD_URL_BYTES = 128 };
void td_address_url(char url[TD_URL_BYTES], const td_address *address, bool tls);

/* A port of 0 in the address becomes the one that the system chose. */
td_status td_listen(int *fd, td_address *address, td_error *err);
/* Sets the options of an accepted socket. */
void td_tune_connection(int fd, const struct sockaddr *peer);
