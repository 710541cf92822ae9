#include "server/http/tls.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "config/small_file.h"

enum { MAX_CHAIN = 16 };

struct td_certificate {
    gnutls_pcert_st chain[MAX_CHAIN];
    unsigned length;
    gnutls_privkey_t key;
    td_certificate *earlier; /* kept, because a session that began with it may still use it */
};

static td_certificate *_Atomic in_use;

static gnutls_datum_t datum_of(const td_buffer *text)
{
    return (gnutls_datum_t){(unsigned char *)text->data, (unsigned)text->length};
}

static td_status import_chain(td_certificate *c, const char *path, td_error *err)
{
    td_buffer text = {0};
    TD_TRY(td_read_small_text(&text, path, err));
    gnutls_datum_t pem = datum_of(&text);
    unsigned length = MAX_CHAIN;
    int code = gnutls_pcert_list_import_x509_raw(c->chain, &length, &pem, GNUTLS_X509_FMT_PEM,
                                                 GNUTLS_X509_CRT_LIST_SORT);
    td_wipe_text(&text); /* the key may be in the same file */
    if (code < 0 || !length)
        return td_fail(err, TD_BAD_SETTING, "'%s' is not a PEM certificate for --tls-cert: %s",
                       path, gnutls_strerror(code));
    c->length = length;
    return TD_OK;
}

static td_status import_key(td_certificate *c, const char *path, td_error *err)
{
    td_buffer text = {0};
    TD_TRY(td_read_small_text(&text, path, err));
    gnutls_datum_t pem = datum_of(&text);
    int code = gnutls_privkey_init(&c->key);
    if (code >= 0)
        code = gnutls_privkey_import_x509_raw(c->key, &pem, GNUTLS_X509_FMT_PEM, NULL, 0);
    td_wipe_text(&text);
    if (code < 0)
        return td_fail(err, TD_BAD_SETTING,
                       "'%s' is not a PEM key without a password, for --tls-key: %s", path,
                       gnutls_strerror(code));
    return TD_OK;
}

static bool key_fits(const td_certificate *c)
{
    unsigned char wanted[64], found[64];
    size_t wanted_size = sizeof wanted, found_size = sizeof found;
    gnutls_pubkey_t own;
    if (gnutls_pubkey_init(&own) < 0)
        return false;
    bool fits = gnutls_pubkey_import_privkey(own, c->key, 0, 0) >= 0 &&
                gnutls_pubkey_get_key_id(own, 0, found, &found_size) >= 0 &&
                gnutls_pubkey_get_key_id(c->chain->pubkey, 0, wanted, &wanted_size) >= 0 &&
                memcmp(wanted, found, wanted_size) == 0;
    gnutls_pubkey_deinit(own);
    return fits;
}

td_status td_certificate_read(td_certificate **certificate, const char *chain_path,
                              const char *key_path, td_error *err)
{
    td_certificate *made = calloc(1, sizeof *made);
    td_status status = made ? import_chain(made, chain_path, err) : td_fail_memory(err);
    if (status == TD_OK)
        status = import_key(made, key_path, err);
    if (status == TD_OK && !key_fits(made))
        status = td_fail(err, TD_BAD_SETTING,
                         "'%s' is not the key of the first certificate in '%s'; give a pair that "
                         "was made together",
                         key_path, chain_path);
    if (status != TD_OK)
        td_certificate_free(made);
    *certificate = status == TD_OK ? made : NULL;
    return status;
}

void td_certificate_free(td_certificate *certificate)
{
    for (td_certificate *c = certificate, *earlier; c; c = earlier) {
        earlier = c->earlier;
        for (unsigned i = 0; i < c->length; i++)
            gnutls_pcert_deinit(&c->chain[i]);
        if (c->key)
            gnutls_privkey_deinit(c->key);
        free(c);
    }
}

static bool is_same(const td_certificate *a, const td_certificate *b)
{
    bool same = a->length == b->length;
    for (unsigned i = 0; same && i < a->length; i++) {
        const gnutls_datum_t *x = &a->chain[i].cert, *y = &b->chain[i].cert;
        same = x->size == y->size && memcmp(x->data, y->data, x->size) == 0;
    }
    return same;
}

void td_tls_use(td_certificate *certificate)
{
    if (in_use && is_same(in_use, certificate)) {
        td_certificate_free(certificate);
        return;
    }
    certificate->earlier = in_use;
    in_use = certificate;
}

int td_tls_present(gnutls_session_t session, const gnutls_datum_t *issuers, int issuer_count,
                   const gnutls_pk_algorithm_t *algorithms, int algorithm_count,
                   gnutls_pcert_st **chain, unsigned *length, gnutls_privkey_t *key)
{
    (void)session, (void)issuers, (void)issuer_count, (void)algorithms, (void)algorithm_count;
    td_certificate *c = in_use;
    *chain = c->chain;
    *length = c->length;
    *key = c->key;
    return 0;
}

void td_tls_end(void)
{
    td_certificate_free(atomic_exchange(&in_use, NULL));
}
