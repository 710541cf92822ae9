#include "core/catalog/roots.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <search.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/file.h"
#include "core/base/text.h"
#include "core/model/names.h"

static td_status fail_path(const char *path, td_error *err)
{
    td_fail_errno(err, errno, "cannot read '%s'", path);
    return td_fail(err, TD_BAD_SETTING, "%s; check the path and its permissions", err->message);
}

/* The name as the user typed it, unless that was "." or "..". */
static const char *directory_name(td_arena *arena, const char *directory)
{
    char real[PATH_MAX];
    const char *name = td_base_name(directory);
    if ((strcmp(name, ".") == 0 || strcmp(name, "..") == 0) && realpath(directory, real))
        name = td_base_name(real);
    td_buffer text = {0};
    td_append_utf8(&text, td_text_of(name));
    name = text.failed ? NULL : td_arena_text(arena, text.data, text.length);
    td_buffer_free(&text);
    return name;
}

static td_status locate(td_root *root, const char **file, td_arena *arena, const char *path,
                        td_error *err)
{
    struct stat info;
    if (stat(path, &info) != 0 || access(path, R_OK) != 0)
        return fail_path(path, err);
    if (!S_ISDIR(info.st_mode) && !S_ISREG(info.st_mode))
        return td_fail(err, TD_BAD_SETTING, "'%s' is neither a directory nor a file", path);

    size_t length = strlen(path);
    if (S_ISREG(info.st_mode)) {
        *file = td_arena_printf(arena, "%s", td_base_name(path));
        length = (size_t)(td_base_name(path) - path);
    }
    while (length > 1 && path[length - 1] == '/')
        length--;
    root->directory = length ? td_arena_text(arena, path, length) : ".";
    return td_arena_check(arena, err);
}

static int name_order(const void *a, const void *b)
{
    return strcmp(a, b);
}

bool td_root_names(const td_root *root, const char *file)
{
    return tfind(file, &root->only, name_order) != NULL;
}

static td_status add_file(td_root *root, const char *file, td_error *err)
{
    return !file || tsearch(file, &root->only, name_order) ? TD_OK : td_fail_memory(err);
}

/* Files of one directory share a root, so that it is read once. */
static td_root *root_of_files(const td_roots *roots, const char *directory)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&roots->served, td_root); i++) {
        td_root *root = &TD_ITEMS(&roots->served, td_root)[i];
        if (root->only && strcmp(root->directory, directory) == 0)
            return root;
    }
    return NULL;
}

static td_status check_prefix(const td_roots *roots, const td_root *root, td_error *err)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&roots->served, td_root); i++) {
        const td_root *other = &TD_ITEMS(&roots->served, td_root)[i];
        if (strcmp(other->prefix, root->prefix) == 0)
            return td_fail(err, TD_BAD_SETTING,
                           "'%s' and '%s' would both be named '%s'; name them apart, as NAME=PATH",
                           other->directory, root->directory, root->alias);
    }
    return TD_OK;
}

td_status td_roots_add(td_roots *roots, const char *argument, td_error *err)
{
    /* A path that exists is used as it is, even if it has an '=' in it. */
    const char *equals = access(argument, F_OK) == 0 ? NULL : strchr(argument, '=');
    td_text name = {argument, equals ? (size_t)(equals - argument) : 0};
    td_root root = {0};
    const char *file = NULL;
    if (equals && (!name.length || name.data[0] == '/' || name.data[0] == '.'))
        equals = NULL;
    TD_TRY(locate(&root, &file, &roots->arena, equals ? equals + 1 : argument, err));
    if (equals && (!td_is_utf8(name) || equals[-1] == '/'))
        return td_fail(err, TD_BAD_SETTING, "'%.*s' cannot be a NAME; use a plain word",
                       TD_SHOW(name));

    td_root *shared = file && !equals ? root_of_files(roots, root.directory) : NULL;
    if (shared)
        return add_file(shared, file, err);
    root.alias = equals ? td_arena_text(&roots->arena, name.data, name.length)
                        : directory_name(&roots->arena, root.directory);
    if (!root.alias)
        return td_fail_memory(err);
    bool is_first = !equals && !roots->served.length;
    root.prefix = is_first ? "" : td_arena_printf(&roots->arena, "%s/", root.alias);
    TD_TRY(td_arena_check(&roots->arena, err));
    TD_TRY(check_prefix(roots, &root, err));
    td_root *added = td_buffer_extend(&roots->served, sizeof root);
    if (!added)
        return td_fail_memory(err);
    *added = root;
    return add_file(added, file, err);
}

td_status td_roots_allow_links_to(td_roots *roots, const char *directory, td_error *err)
{
    if (access(directory, X_OK) != 0)
        return fail_path(directory, err);
    const char *copy = td_arena_printf(&roots->arena, "%s", directory);
    td_buffer_append(&roots->link_targets, &copy, sizeof copy);
    return copy ? td_buffer_check(&roots->link_targets, err) : td_fail_memory(err);
}

static void leave_to_arena(void *name)
{
    (void)name;
}

void td_roots_free(td_roots *roots)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&roots->served, td_root); i++)
        tdestroy(TD_ITEMS(&roots->served, td_root)[i].only, leave_to_arena);
    td_buffer_free(&roots->served);
    td_buffer_free(&roots->link_targets);
    td_arena_free(&roots->arena);
}

/* ---- Symbolic links ---- */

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
const char *td_path_in_hub_cache(const char *holder, const char *target)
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
    const char *in_cache = td_path_in_hub_cache(holder, target);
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
