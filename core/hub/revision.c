#include "core/hub/revision.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/quant/config.h"

const td_branch td_branches[TD_BRANCH_COUNT] = {
    {"main", TD_DTYPE_UNKNOWN}, {"f32", TD_F32}, {"f16", TD_F16}, {"bf16", TD_BF16}};

/* A commit is a tag and then its branch's number, so that finding it plans no other branch. */
static void end_commit(char ending[TD_COMMIT_DIGITS - TD_TAG_DIGITS + 1], const td_branch *branch)
{
    snprintf(ending, TD_COMMIT_DIGITS - TD_TAG_DIGITS + 1, "%08x",
             (unsigned)(branch - td_branches));
}

const td_branch *td_branch_find(td_text revision)
{
    for (const td_branch *branch = td_branches; branch < td_branches + TD_BRANCH_COUNT; branch++) {
        char ending[TD_COMMIT_DIGITS - TD_TAG_DIGITS + 1];
        end_commit(ending, branch);
        if (td_text_is(revision, branch->name) ||
            (revision.length == TD_COMMIT_DIGITS &&
             memcmp(revision.data + TD_TAG_DIGITS, ending, strlen(ending)) == 0))
            return branch;
    }
    return NULL;
}

/* ---- Gathering ---- */

static td_status add_entry(td_revision *revision, td_repo_entry *entry, const char *folder,
                           const char *name, td_error *err)
{
    entry->path = td_arena_printf(&revision->arena, "%s%s", folder, name);
    td_buffer_append(&revision->entries, entry, sizeof *entry);
    return entry->path ? td_buffer_check(&revision->entries, err) : td_fail_memory(err);
}

/* A client that has the blob from the Hub then needs no second copy. The name is a digest, so it
 * holds only if the blob has not changed since it was linked. */
static bool tag_as_blob(td_repo_entry *entry)
{
    char target[PATH_MAX] = "";
    struct stat link;
    const td_file *file = entry->file;
    if (readlink(file->path, target, sizeof target - 1) <= 0 || !td_blob_name(target) ||
        lstat(file->path, &link) != 0 || td_is_later(file->stamp.changed, link.st_mtim))
        return false;
    snprintf(entry->tag, sizeof entry->tag, "%.64s", td_blob_name(target));
    return true;
}

static td_status add_stored(td_revision *revision, const char *folder, td_model *model,
                            const td_member *member, td_error *err)
{
    const td_file *file = &member->file;
    if (file->name[0] == '.') /* a model, since the user named it, but no part of a repo */
        return TD_OK;
    td_repo_entry entry = {.bytes = file->stamp.size, .model = model, .file = file};
    td_hash hash = td_hash_begin();
    td_hash_field(&hash, folder, strlen(folder));
    td_member_hash(&hash, member, revision->portable);
    TD_TRY(td_hash_end_tag(entry.tag, &hash, err));
    bool is_blob = revision->directory->commit && !revision->portable && tag_as_blob(&entry);
    revision->is_edited |= model->history.is_edited && !is_blob;
    return add_entry(revision, &entry, folder, file->name, err);
}

/* The converted weights that a folder shows, and the model that they are made from. */
typedef struct stand_in {
    const td_converted *converted; /* or NULL */
    const td_model *source;
} stand_in;

/* Whether they replace this file of a model beside them, or make it false. */
static bool is_superseded(const td_member *member, const td_model *model, stand_in by)
{
    const char *name = member->file.name;
    if (td_is_quant_config_file(name))
        return by.converted->is_quantized || strcmp(name, "config.json") == 0;
    bool is_weights = member < model->members + model->weight_count || td_index_extension(name);
    return is_weights && (model == by.source || td_converted_replaces(by.source, model));
}

static td_status add_model(td_revision *revision, const char *folder, td_model *model, stand_in by,
                           td_error *err)
{
    for (const td_member *m = model->members; m < model->members + model->member_count; m++) {
        if (m->file.stamp.mtime.tv_sec > revision->modified)
            revision->modified = m->file.stamp.mtime.tv_sec;
        bool is_offered = model->code == TD_OK || m < model->members + model->weight_count;
        if (is_offered && (!by.converted || !is_superseded(m, model, by)))
            TD_TRY(add_stored(revision, folder, model, m, err));
    }
    return TD_OK;
}

static bool may_pass(td_status status)
{
    return status == TD_STALE_FILE || status == TD_MODEL_CHANGED || status == TD_NO_MEMORY ||
           status == TD_IO_ERROR;
}

static td_status check_named_weights(const td_directory *directory, const char *name, td_error *err)
{
    for (size_t i = 0; name && i < directory->model_count; i++)
        if (directory->models[i] != directory->main &&
            strcmp(td_base_name(directory->models[i]->id), name) == 0)
            return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                           "config.json has transformers load %.200s instead", name);
    return TD_OK;
}

static td_status add_converted(stand_in *made, td_revision *revision, const char *folder,
                               const td_directory *directory, td_error *err)
{
    td_model *model = directory->main;
    td_repo_entry entry = {.model = model};
    td_status status = td_converted_get(&entry.converted, model, revision->branch->dtype,
                                        revision->portable, revision->engine, err);
    if (status == TD_OK)
        status = check_named_weights(directory, entry.converted->named_weights, err);
    if (status != TD_OK) {
        if (!may_pass(status))
            err->code = TD_MODEL_NOT_FOUND;
        return td_error_context(err, "model '%.300s'", model->id);
    }
    for (size_t i = 0; i < entry.converted->file_count; i++) {
        const td_converted_file *file = entry.converted_file = &entry.converted->files[i];
        entry.bytes = file->bytes;
        memcpy(entry.tag, file->tag, sizeof file->tag);
        TD_TRY(add_entry(revision, &entry, folder, file->name, err));
    }
    *made = (stand_in){entry.converted, model};
    return TD_OK;
}

static td_status check_convertible(const td_directory *directory, td_error *err)
{
    if (!directory->main || directory->main->code != TD_OK)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "it has no main weights, such as model.safetensors");
    return td_converted_check(directory->main, err) == TD_OK ? TD_OK
                                                             : (err->code = TD_MODEL_NOT_FOUND);
}

/* Its weights stay listed and fail to download, so that no copy of the repo just lacks them. */
static bool is_being_replaced(const td_model *model)
{
    bool is_changing = model->code == TD_MODEL_CHANGED;
    for (size_t i = 0; i < model->weight_count; i++)
        is_changing |= model->members[i].file.stamp.has_writer;
    return is_changing && model->history.served;
}

/* `folder` is "" or ends in '/'. The modules of a pipeline stay as stored: sentence-transformers
 * takes their configs as arguments, and would fail on a dtype. */
static td_status add_directory(td_revision *revision, const char *folder,
                               const td_directory *directory, bool converts, td_error *err)
{
    stand_in converted = {0};
    if (converts) {
        td_status status = check_convertible(directory, err);
        if (status == TD_OK)
            status = add_converted(&converted, revision, folder, directory, err);
        if (status != TD_OK && (directory == revision->directory || status != TD_MODEL_NOT_FOUND))
            return status;
    }
    for (size_t i = 0; i < directory->model_count; i++)
        if (directory->models[i]->code == TD_OK || is_being_replaced(directory->models[i]))
            TD_TRY(add_model(revision, folder, directory->models[i], converted, err));
    if (directory->side_files)
        TD_TRY(add_model(revision, folder, directory->side_files, (stand_in){0}, err));

    for (const td_directory *child = SLIST_FIRST(&directory->children); child;
         child = SLIST_NEXT(child, sibling)) {
        const char *below = td_arena_printf(&revision->arena, "%s%s/", folder, child->self.name);
        TD_TRY(below ? add_directory(revision, below, child, converts && !child->is_part, err)
                     : td_fail_memory(err));
    }
    return TD_OK;
}

/* Of two entries with one path, a converted file comes first. */
static int entry_order(const void *left, const void *right)
{
    const td_repo_entry *a = left, *b = right;
    int order = strcmp(a->path, b->path);
    if (!order)
        order = !a->converted - !b->converted;
    return order ? order : strcmp(a->tag, b->tag);
}

/* Several models may list one file. */
static void sort_without_repeats(td_buffer *list)
{
    td_buffer_sort(list, sizeof(td_repo_entry), entry_order);
    td_repo_entry *entries = TD_ITEMS(list, td_repo_entry);
    size_t kept = 0;
    for (size_t i = 0; i < TD_ITEM_COUNT(list, td_repo_entry); i++)
        if (!kept || strcmp(entries[kept - 1].path, entries[i].path) != 0)
            entries[kept++] = entries[i];
    td_buffer_truncate(list, kept * sizeof *entries);
}

static const td_repo_entry *entry_at(const td_revision *revision, size_t at)
{
    return &TD_ITEMS(&revision->entries, td_repo_entry)[at];
}

/* Of the files from `first` on whose paths start as its own does for `length` bytes. */
static td_status tag_files(char tag[TD_TAG_DIGITS + 1], const td_revision *revision, size_t first,
                           size_t end, size_t length, td_error *err)
{
    td_hash hash = td_hash_begin();
    for (size_t i = first; i < end; i++) {
        const td_repo_entry *file = entry_at(revision, i);
        if (strncmp(file->path, entry_at(revision, first)->path, length) != 0)
            break;
        td_hash_field(&hash, file->path, strlen(file->path));
        td_hash_bytes(&hash, file->tag, strlen(file->tag));
    }
    return td_hash_end_tag(tag, &hash, err);
}

/* Appends a folder for each start of a path that the file before it does not share. */
static td_status add_folders(td_revision *revision, size_t files, td_error *err)
{
    for (size_t i = 0; i < files; i++) {
        const char *path = entry_at(revision, i)->path;
        for (const char *slash = path; (slash = strchr(slash, '/')); slash++) {
            size_t length = (size_t)(slash - path);
            if (i && strncmp(entry_at(revision, i - 1)->path, path, length + 1) == 0)
                continue;
            td_repo_entry folder = {.path = td_arena_text(&revision->arena, path, length)};
            TD_TRY(tag_files(folder.tag, revision, i, files, length + 1, err));
            td_buffer_append(&revision->entries, &folder, sizeof folder);
        }
    }
    TD_TRY(td_arena_check(&revision->arena, err));
    return td_buffer_check(&revision->entries, err);
}

td_status td_revision_read(td_revision *revision, td_error *err)
{
    bool converts = revision->branch->dtype != TD_DTYPE_UNKNOWN;
    TD_TRY(add_directory(revision, "", revision->directory, converts, err));
    sort_without_repeats(&revision->entries);
    size_t files = TD_ITEM_COUNT(&revision->entries, td_repo_entry);
    TD_TRY(tag_files(revision->commit, revision, 0, files, 0, err));
    end_commit(revision->commit + TD_TAG_DIGITS, revision->branch);
    /* A client that shares the served cache writes the commit into refs/main. But one that has
     * some files of an edited snapshot must not take the others for their fellows. */
    revision->is_snapshot = revision->directory->commit && !converts &&
                            (revision->is_asked_by_commit || !revision->is_edited);
    if (revision->is_snapshot)
        memcpy(revision->commit, revision->directory->commit, TD_COMMIT_DIGITS);
    TD_TRY(add_folders(revision, files, err));
    sort_without_repeats(&revision->entries);
    return TD_OK;
}

void td_revision_free(td_revision *revision)
{
    td_buffer_free(&revision->entries);
    td_arena_free(&revision->arena);
}

/* ---- Using ---- */

static int path_order(const void *path, const void *entry)
{
    return td_text_compare(*(const td_text *)path,
                           td_text_of(((const td_repo_entry *)entry)->path));
}

const td_repo_entry *td_revision_entry(const td_revision *revision, td_text path)
{
    size_t count = TD_ITEM_COUNT(&revision->entries, td_repo_entry);
    return count ? bsearch(&path, revision->entries.data, count, sizeof(td_repo_entry), path_order)
                 : NULL;
}

td_status td_repo_entry_plan(td_view *view, const td_repo_entry *entry, td_error *err)
{
    if (entry->model->code != TD_OK)
        return td_fail(err, TD_MODEL_CHANGED, "%s", entry->model->message);
    if (!entry->file)
        return td_converted_plan(view, entry->model, entry->converted, entry->converted_file, err);
    TD_TRY(td_view_open_file(view, entry->file, err));
    return td_view_add_file(view, entry->file, err);
}
