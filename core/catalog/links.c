#include "core/catalog/links.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>

#include "core/base/file.h"
#include "core/model/names.h"

static void allow(td_link_rule *rule, const char *directory)
{
    char real[PATH_MAX];
    if (realpath(directory, real))
        td_buffer_append(&rule->directories, real, strlen(real) + 1);
}

td_status td_link_rule_init(td_link_rule *rule, const td_roots *roots, td_error *err)
{
    *rule = (td_link_rule){0};
    for (size_t i = 0; i < TD_ITEM_COUNT(&roots->served, td_root); i++)
        allow(rule, TD_ITEMS(&roots->served, td_root)[i].directory);
    for (size_t i = 0; i < TD_ITEM_COUNT(&roots->link_targets, const char *); i++)
        allow(rule, TD_ITEMS(&roots->link_targets, const char *)[i]);
    return td_buffer_check(&rule->directories, err);
}

void td_link_rule_free(td_link_rule *rule)
{
    td_buffer_free(&rule->directories);
}

/* From CACHE/models--org--name/snapshots/..., links may lead to the cache's blobs and no further: a
 * repository that was copied out of a cache must not open up the directory that it now lies in. */
static const char *path_in_hub_cache(const char *holder, const char *target)
{
    for (const char *repo = holder; (repo = strstr(repo, "/models--")); repo++) {
        const char *inside = strchr(repo + 1, '/');
        size_t cache_length = (size_t)(repo - holder);
        if (!inside || !td_starts_with(inside, "/snapshots/") ||
            strncmp(target, holder, cache_length) != 0)
            continue;
        const char *in_cache = target + cache_length;
        if (strncmp(in_cache, repo, (size_t)(inside - repo) + 1) == 0 ||
            td_starts_with(in_cache, "/blobs/") ||
            fnmatch("/models--*/blobs/*", in_cache, FNM_PATHNAME) == 0)
            return in_cache;
    }
    return NULL;
}

td_link_verdict td_link_judge(const td_link_rule *rule, const char *holder, const char *target)
{
    const char *in_cache = path_in_hub_cache(holder, target);
    if (in_cache && !td_is_private_path(in_cache))
        return TD_LINK_ALLOWED;
    td_link_verdict verdict = in_cache ? TD_LINK_TO_HIDDEN : TD_LINK_LEAVES;
    const td_buffer *list = &rule->directories;
    for (size_t at = 0; at < list->length; at += strlen(list->data + at) + 1) {
        if (!td_path_within(target, list->data + at))
            continue;
        if (!td_is_private_path(target + strlen(list->data + at)))
            return TD_LINK_ALLOWED;
        verdict = TD_LINK_TO_HIDDEN;
    }
    return verdict;
}
