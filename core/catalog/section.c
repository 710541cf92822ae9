#include "core/catalog/section.h"

#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/formats/import.h"

td_section *td_section_new(const struct td_root *root, const td_file *self, const char *real)
{
    td_section *section = malloc(sizeof *section);
    if (!section)
        return NULL;
    *section = (td_section){.references = 1, .root = root};
    section->self = td_file_copy(&section->arena, self);
    section->real = td_arena_text(&section->arena, real, strlen(real));
    if (!section->arena.failed)
        return section;
    td_section_unref(section);
    return NULL;
}

static bool owns_model(const td_finding *finding)
{
    return finding->type == TD_FOUND_MODEL || finding->type == TD_FOUND_SIDE_FILES;
}

static void forget_file(void *known)
{
    td_table_unref(((td_known_file *)known)->table);
}

static void leave_file(void *known)
{
    (void)known;
}

void td_section_unref(td_section *section)
{
    if (--section->references > 0)
        return;
    const td_finding *findings = TD_ITEMS(&section->findings, td_finding);
    for (size_t i = 0; i < TD_ITEM_COUNT(&section->findings, td_finding); i++)
        if (owns_model(&findings[i]))
            td_model_unref(findings[i].model);
    td_buffer_free(&section->findings);
    tdestroy(section->known_inodes, leave_file);
    tdestroy(section->known_files, forget_file);
    td_arena_free(&section->arena);
    free(section);
}

bool td_section_add(td_section *section, td_finding finding)
{
    if (finding.name)
        finding.name = td_arena_text(&section->arena, finding.name, strlen(finding.name));
    td_buffer_append(&section->findings, &finding, sizeof finding);
    if (section->findings.failed && owns_model(&finding))
        td_model_unref(finding.model);
    return !section->findings.failed;
}

void td_section_watch(td_section *section, td_watch *watch, const char *real, const char *path)
{
    td_finding finding = {TD_FOUND_WATCH, .name = path, .watch = td_watch_directory(watch, real)};
    if (finding.watch < 0)
        section->is_unwatched = true;
    else
        td_section_add(section, finding);
}

static int path_order(const void *a, const void *b)
{
    return strcmp(((const td_known_file *)a)->path, ((const td_known_file *)b)->path);
}

td_known_file *td_section_file(const td_section *section, const char *path)
{
    td_known_file key = {.path = path}, **node = tfind(&key, &section->known_files, path_order);
    return node ? *node : NULL;
}

static int inode_order(const void *left, const void *right)
{
    const td_file *a = &((const td_known_file *)left)->table->file;
    const td_file *b = &((const td_known_file *)right)->table->file;
    if (a->stamp.inode != b->stamp.inode)
        return a->stamp.inode < b->stamp.inode ? -1 : 1;
    if (a->stamp.device != b->stamp.device)
        return a->stamp.device < b->stamp.device ? -1 : 1;
    return strcmp(a->name, b->name);
}

td_known_file *td_section_twin(const td_section *section, const td_file *file)
{
    td_known_file key = {.table = &(td_table){.file = *file}};
    td_known_file **node = tfind(&key, &section->known_inodes, inode_order);
    return node ? *node : NULL;
}

td_status td_section_add_file(td_known_file **known, td_section *section, const char *path,
                              td_table *table, td_error *err)
{
    td_known_file entry = {.path = table->file.path, .table = table};
    if (strcmp(path, entry.path) != 0)
        entry.path = td_arena_text(&section->arena, path, strlen(path));
    *known = entry.path ? td_arena_copy(&section->arena, &entry, sizeof entry) : NULL;
    if (!*known || !tsearch(*known, &section->known_files, path_order)) {
        td_table_unref(table);
        return td_fail_memory(err);
    }
    return tsearch(*known, &section->known_inodes, inode_order) ? TD_OK : td_fail_memory(err);
}

/* ---- Changes ---- */

/* Whether a file that was written to, such as a log, belongs to no model and is still not one. */
static bool is_still_ignored(const td_section *section, const char *directory, const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s%s", directory, td_ends_with(directory, "/") ? "" : "/", name);
    const td_known_file *known = td_section_file(section, path);
    struct stat info;
    if (!known || known->table->importer || td_version_is_tracked(&known->table->file.stamp) ||
        lstat(path, &info) != 0 || !S_ISREG(info.st_mode))
        return false;

    td_table *table;
    td_error unused;
    if (td_table_read(&table, &(td_file){name, path, td_stamp_of(&info)}, NULL, &unused) != TD_OK)
        return false;
    bool is_model = table->importer;
    td_table_unref(table);
    return !is_model;
}

bool td_section_apply_changes(td_section *section, const td_changes *changes)
{
    section->is_stale |= changes->is_everything || section->is_unsettled;
    const td_change *list = TD_ITEMS(&changes->list, td_change);
    for (size_t i = 0; i < TD_ITEM_COUNT(&section->findings, td_finding); i++) {
        const td_finding *found = &TD_ITEMS(&section->findings, td_finding)[i];
        if (found->type != TD_FOUND_WATCH)
            continue;
        for (size_t c = 0; !section->is_stale && c < TD_ITEM_COUNT(&changes->list, td_change); c++)
            if (list[c].watch == found->watch)
                section->is_stale = !found->name || !list[c].file[0] ||
                                    !is_still_ignored(section, found->name, list[c].file);
    }
    return section->is_stale;
}

bool td_section_keep(const td_section *section)
{
    if (section->is_stale || section->is_unwatched)
        return false;
    /* A write through a hard link elsewhere causes no event in this directory. */
    for (size_t i = 0; i < TD_ITEM_COUNT(&section->findings, td_finding); i++) {
        const td_finding *found = &TD_ITEMS(&section->findings, td_finding)[i];
        for (size_t m = 0; owns_model(found) && m < found->model->member_count; m++)
            if (!td_version_keep(&found->model->members[m].file.stamp))
                return false;
    }
    return true;
}
