/* The files that a config names, read and checked: the part of the daemon that a reload replaces.
 * All of it is loaded before any is used, so after an error the previous setup still applies. */
#pragma once

#include "config/settings.h"
#include "core/catalog/roots.h"
#include "server/http/listener.h"
#include "server/http/tls.h"

typedef struct td_setup {
    td_roots roots;
    td_buffer tokens;            /* td_token * */
    td_certificate *certificate; /* NULL without TLS */
} td_setup;

/* `address` is where the daemon listens. Fails with TD_BAD_SETTING, naming the setting's source. */
td_status td_setup_read(td_setup **setup, const td_config *config, const td_address *address,
                        td_error *err);
void td_setup_free(td_setup *setup);

/* Adds these paths, which must be strings of the config, and the config's link targets. */
td_status td_gather_roots(td_roots *roots, const td_config *config, const char *const *paths,
                          size_t count, td_error *err);
