#include "server/daemon/setup.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/file.h"
#include "server/http/tokens.h"

td_status td_gather_roots(td_roots *roots, const td_config *config, const char *const *paths,
                          size_t count, td_error *err)
{
    for (size_t i = 0; i < count; i++)
        if (td_roots_add(roots, paths[i], err) != TD_OK)
            return td_config_blame(config, paths[i], err);
    for (size_t i = 0; i < TD_ITEM_COUNT(&config->allow_links_to, const char *); i++) {
        const char *target = TD_ITEMS(&config->allow_links_to, const char *)[i];
        if (td_roots_allow_links_to(roots, target, err) != TD_OK)
            return td_config_blame(config, target, err);
    }
    return TD_OK;
}

static td_status read_access(td_setup *setup, const td_config *config, const td_address *address,
                             td_error *err)
{
    const char *path = config->token_file;
    if (!path && !config->allow_anonymous && !address->is_loopback) {
        err->code = td_fail(err, TD_BAD_SETTING,
                            "listening beyond loopback lets the network read your models; add "
                            "--token-file FILE, or --allow-anonymous if that is what you want");
        return td_config_blame(config, config->listen, err);
    }
    if (!path)
        return TD_OK;
    td_status status =
        config->allow_anonymous
            ? td_fail(err, TD_BAD_SETTING, "give either --token-file or --allow-anonymous")
            : td_tokens_read(&setup->tokens, path, err);
    return status == TD_OK ? TD_OK : td_config_blame(config, path, err);
}

static td_status read_certificate(td_setup *setup, const td_config *config, td_error *err)
{
    const char *chain = config->tls_cert, *key = config->tls_key;
    if (!chain && !key)
        return TD_OK;
    td_status status =
        chain && key ? td_certificate_read(&setup->certificate, chain, key, err)
                     : td_fail(err, TD_BAD_SETTING, "TLS needs both --tls-cert and --tls-key");
    if (status == TD_OK)
        return TD_OK;
    return td_config_blame(config, key && (!chain || strstr(err->message, key)) ? key : chain, err);
}

static td_status check_log_place(const td_roots *roots, const char *path, td_error *err)
{
    char directory[PATH_MAX], real[PATH_MAX], served[PATH_MAX];
    snprintf(directory, sizeof directory, "%.*s.", (int)(td_base_name(path) - path), path);
    struct stat info;
    bool exists = stat(path, &info) == 0;
    errno = EISDIR;
    if ((exists && S_ISDIR(info.st_mode)) || !realpath(directory, real) ||
        access(exists ? path : real, W_OK) != 0)
        return td_fail_errno(err, errno, "cannot write to '%s'", path);
    for (size_t i = 0; i < TD_ITEM_COUNT(&roots->served, td_root); i++) {
        const td_root *root = &TD_ITEMS(&roots->served, td_root)[i];
        if (!root->only && realpath(root->directory, served) && td_path_within(real, served))
            return td_fail(err, TD_BAD_SETTING,
                           "'%s' lies in a served directory, and those are never written to; put "
                           "it elsewhere",
                           path);
    }
    return TD_OK;
}

static td_status fill(td_setup *setup, const td_config *config, const td_address *address,
                      td_error *err)
{
    TD_TRY(td_gather_roots(&setup->roots, config, TD_ITEMS(&config->dirs, const char *),
                           TD_ITEM_COUNT(&config->dirs, const char *), err));
    TD_TRY(read_access(setup, config, address, err));
    const char *log = config->access_log;
    if (log && strcmp(log, "-") != 0 && check_log_place(&setup->roots, log, err) != TD_OK)
        return td_config_blame(config, log, err);
    return read_certificate(setup, config, err);
}

td_status td_setup_read(td_setup **setup, const td_config *config, const td_address *address,
                        td_error *err)
{
    td_setup *made = calloc(1, sizeof *made);
    td_status status = made ? fill(made, config, address, err) : td_fail_memory(err);
    if (status != TD_OK)
        td_setup_free(made);
    *setup = status == TD_OK ? made : NULL;
    return status;
}

void td_setup_free(td_setup *setup)
{
    if (!setup)
        return;
    td_roots_free(&setup->roots);
    td_tokens_free(&setup->tokens);
    td_certificate_free(setup->certificate);
    free(setup);
}
