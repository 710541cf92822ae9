/* The certificate that handshakes present. GnuTLS asks for it without a context, so the one in use
 * is the process's. */
#pragma once

#include <gnutls/abstract.h>

#include "core/base/error.h"

#define TD_TLS_PRIORITIES "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2"

typedef struct td_certificate td_certificate;

/* Reads PEM files, and checks that they belong together. Fails with TD_BAD_SETTING. */
td_status td_certificate_read(td_certificate **certificate, const char *chain_path,
                              const char *key_path, td_error *err);
void td_certificate_free(td_certificate *certificate);

/* Takes ownership of the certificate, and uses it for all later handshakes. */
void td_tls_use(td_certificate *certificate);
gnutls_certificate_retrieve_function2 td_tls_present;
/* Frees every certificate that was used. No connection may be left. */
void td_tls_end(void);
