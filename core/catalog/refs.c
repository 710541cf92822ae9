#include "core/catalog/refs.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "core/base/nearest.h"
#include "core/model/names.h"

enum { MAX_REF_BYTES = 128 };

/* The stamp is not checked, so that a ref which is being replaced gives its old commit or its new
 * one. If it is the new one, the old stamp only causes another scan. */
static td_status read_commit(td_ref *ref, td_arena *arena, td_error *err)
{
    char text[MAX_REF_BYTES];
    int fd = open(ref->file.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    ssize_t length = fd < 0 ? -1 : pread(fd, text, sizeof text, 0);
    int errnum = errno;
    if (fd >= 0)
        close(fd);
    if (length < 0)
        return errnum == ENOENT ? TD_OK
                                : td_fail_errno(err, errnum, "cannot read refs/%s", ref->file.name);
    td_text commit = td_text_trim(td_text_skip_bom((td_text){text, (size_t)length}));
    ref->commit = td_arena_text(arena, commit.data, commit.length);
    return td_arena_check(arena, err);
}

/* A ref that cannot be read is left out, and tried again by the next scan. */
static td_status skip_unreadable(td_refs *refs, td_section *section, bool hides_main, td_error *err)
{
    if (err->code != TD_IO_ERROR)
        return err->code;
    section->is_unwatched = true;
    if (hides_main)
        refs->main_problem = td_arena_printf(&section->arena, "has no main: %s", err->message);
    return td_arena_check(&section->arena, err);
}

static td_status add_ref(td_refs *refs, td_section *section, const td_dirent *entry,
                         const char *name, td_error *err)
{
    bool is_main = strcmp(name, "main") == 0;
    td_file named = {name, entry->file.path, entry->file.stamp};
    td_ref ref = {td_file_copy(&section->arena, &named), ""};
    TD_TRY(td_arena_check(&section->arena, err));
    td_status status = entry->type == TD_ENTRY_FILE
                           ? read_commit(&ref, &section->arena, err)
                           : td_fail(err, TD_IO_ERROR, "refs/%s %s", name, entry->problem);
    if (status != TD_OK)
        return skip_unreadable(refs, section, is_main, err);
    if (is_main)
        refs->main = ref.commit;
    td_buffer_append(&refs->list, &ref, sizeof ref);
    return td_buffer_check(&refs->list, err);
}

/* `prefix` begins the names of its refs: "" or ending in '/'. */
static td_status read_folder(td_refs *refs, const td_folder *parent, const td_dirent *self,
                             const char *prefix, unsigned depth, td_error *err)
{
    td_section *section = parent->section;
    td_folder folder = {parent->links,   parent->watch, section,
                        self->file.path, self->real,    .root = parent->root};
    td_status status = td_folder_read(&folder, err);
    if (status != TD_OK) {
        td_folder_free(&folder);
        return skip_unreadable(refs, section, !prefix[0], err);
    }
    td_file copy = td_file_copy(&section->arena, &self->file);
    td_buffer_append(&refs->folders, &copy, sizeof copy);
    for (size_t i = 0; status == TD_OK && i < folder.count; i++) {
        const td_dirent *entry = &folder.entries[i];
        bool is_folder = entry->type == TD_ENTRY_DIRECTORY;
        const char *name = td_arena_printf(&folder.arena, "%s%s%s", prefix, entry->file.name,
                                           is_folder ? "/" : "");
        if (!name)
            status = td_fail_memory(err);
        else if (is_folder && !entry->is_link && depth < TD_MAX_REF_PARTS)
            status = read_folder(refs, &folder, entry, name, depth + 1, err);
        else if (!is_folder && !td_matches_any(name, "*.lock *.tmp"))
            status = add_ref(refs, section, entry, name, err);
    }
    td_folder_free(&folder);
    return status;
}

static int commit_order(const void *left, const void *right)
{
    const td_ref *a = left, *b = right;
    int order = strcmp(a->commit, b->commit);
    return order ? order : strcmp(a->file.name, b->file.name);
}

td_status td_refs_read(td_refs *refs, const td_folder *repo, td_error *err)
{
    *refs = (td_refs){.main = ""};
    const td_dirent *folder = td_folder_entry(repo, "refs");
    if (folder && folder->type == TD_ENTRY_DIRECTORY)
        TD_TRY(read_folder(refs, repo, folder, "", 1, err));
    if (folder && folder->type == TD_ENTRY_UNUSABLE)
        refs->main_problem =
            td_arena_printf(&repo->section->arena, "has no main: refs %s", folder->problem);
    td_buffer_sort(&refs->list, sizeof(td_ref), commit_order);
    TD_TRY(td_buffer_check(&refs->folders, err));
    return td_arena_check(&repo->section->arena, err);
}

void td_refs_free(td_refs *refs)
{
    td_buffer_free(&refs->list);
    td_buffer_free(&refs->folders);
}

static bool commit_at(td_text *commit, const void *refs, size_t at)
{
    *commit = td_text_of(((const td_ref *)refs)[at].commit);
    return true;
}

size_t td_refs_to(const td_ref **first, const td_refs *refs, const char *commit)
{
    const td_ref *all = TD_ITEMS(&refs->list, td_ref);
    size_t count = TD_ITEM_COUNT(&refs->list, td_ref);
    size_t at = td_names_seek(commit_at, all, count, td_text_of(commit)), end = at;
    while (end < count && strcmp(all[end].commit, commit) == 0)
        end++;
    *first = end > at ? all + at : NULL;
    return end - at;
}
