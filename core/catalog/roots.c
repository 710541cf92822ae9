#include "core/catalog/roots.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/file.h"
#include "core/base/text.h"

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

static td_status locate(td_root *root, td_arena *arena, const char *path, td_error *err)
{
    struct stat info;
    if (stat(path, &info) != 0 || access(path, R_OK) != 0)
        return fail_path(path, err);
    if (!S_ISDIR(info.st_mode) && !S_ISREG(info.st_mode))
        return td_fail(err, TD_BAD_SETTING, "'%s' is neither a directory nor a file", path);

    size_t length = strlen(path);
    if (S_ISREG(info.st_mode)) {
        root->only = td_arena_printf(arena, "%s", td_base_name(path));
        length = (size_t)(td_base_name(path) - path);
    }
    while (length > 1 && path[length - 1] == '/')
        length--;
    root->directory = length ? td_arena_text(arena, path, length) : ".";
    return td_arena_check(arena, err);
}

/* Files of one directory share its prefix; anything else needs one of its own. */
static const td_root *find_sibling(const td_roots *roots, const td_root *root)
{
    for (size_t i = 0; root->only && i < TD_ITEM_COUNT(&roots->served, td_root); i++) {
        const td_root *other = &TD_ITEMS(&roots->served, td_root)[i];
        if (other->only && strcmp(other->directory, root->directory) == 0)
            return other;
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
    /* A path that exists is taken as it is, even if it has an '=' in it. */
    const char *equals = access(argument, F_OK) == 0 ? NULL : strchr(argument, '=');
    td_text name = {argument, equals ? (size_t)(equals - argument) : 0};
    td_root root = {0};
    if (equals && (!name.length || name.data[0] == '/' || name.data[0] == '.'))
        equals = NULL;
    TD_TRY(locate(&root, &roots->arena, equals ? equals + 1 : argument, err));
    if (equals && (!td_is_utf8(name) || equals[-1] == '/'))
        return td_fail(err, TD_BAD_SETTING, "'%.*s' cannot be a NAME; use a plain word",
                       TD_SHOW(name));

    const td_root *sibling = equals ? NULL : find_sibling(roots, &root);
    root.alias = equals ? td_arena_text(&roots->arena, name.data, name.length)
                        : directory_name(&roots->arena, root.directory);
    if (!root.alias)
        return td_fail_memory(err);
    root.prefix = sibling ? sibling->prefix
                  : equals || roots->served.length
                      ? td_arena_printf(&roots->arena, "%s/", root.alias)
                      : "";
    TD_TRY(td_arena_check(&roots->arena, err));
    if (!sibling)
        TD_TRY(check_prefix(roots, &root, err));
    td_buffer_append(&roots->served, &root, sizeof root);
    return td_buffer_check(&roots->served, err);
}

td_status td_roots_allow_links_to(td_roots *roots, const char *directory, td_error *err)
{
    if (access(directory, X_OK) != 0)
        return fail_path(directory, err);
    const char *copy = td_arena_printf(&roots->arena, "%s", directory);
    td_buffer_append(&roots->link_targets, &copy, sizeof copy);
    return copy ? td_buffer_check(&roots->link_targets, err) : td_fail_memory(err);
}

void td_roots_free(td_roots *roots)
{
    td_buffer_free(&roots->served);
    td_buffer_free(&roots->link_targets);
    td_arena_free(&roots->arena);
}
