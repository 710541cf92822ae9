#include "core/hub/revision.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/quant/config.h"

typedef struct lister {
    const td_revision_query *query;
    const td_context *context;
    time_t modified;
    bool is_edited;
    size_t converted_count; /* of models */
    td_buffer entries;      /* td_repo_entry */
} lister;

static td_status add_entry(lister *l, td_repo_entry *entry, const char *folder, const char *name,
                           td_error *err)
{
    entry->path = td_arena_printf(l->context->arena, "%s%s", folder, name);
    td_buffer_append(&l->entries, entry, sizeof *entry);
    return entry->path ? td_buffer_check(&l->entries, err) : td_fail_memory(err);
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

static td_status add_stored(lister *l, const char *folder, const td_model *model,
                            const td_member *member, td_error *err)
{
    const td_file *file = &member->file;
    /* A hidden file that the user named is served, but not in a repo. */
    if (file->name[0] == '.' && strcmp(file->name, TD_DCP_METADATA) != 0)
        return TD_OK;
    td_repo_entry entry = {.bytes = file->stamp.size, .model = model, .file = file};
    td_hash hash = td_hash_begin();
    td_hash_field(&hash, folder, strlen(folder));
    td_member_hash(&hash, member, l->query->portable);
    TD_TRY(td_hash_end_tag(entry.tag, &hash, err));
    bool is_blob =
        l->query->branch->directory->commit && !l->query->portable && tag_as_blob(&entry);
    l->is_edited |= model->history.is_edited && !is_blob;
    const char *gguf_name = l->query->branch->directory->gguf_name;
    return add_entry(l, &entry, folder, gguf_name && member->table ? gguf_name : file->name, err);
}

/* The converted weights that a folder shows, and the model that they are made from. */
typedef struct stand_in {
    const td_converted *converted; /* or NULL */
    const td_model *source;
} stand_in;

static bool holds_weights(const td_member *member, const td_model *model)
{
    return member < model->members + model->weight_count || td_index_extension(member->file.name);
}

/* The base in another program's form lacks the adapter, and vLLM would load Mistral's first. */
static bool is_unmerged_copy(const td_model *model)
{
    return td_matches_any(td_base_name(model->id), "consolidated* *.gguf *.onnx");
}

/* Whether the converted weights replace this file of a model beside them, or contradict it. */
static bool is_superseded(const td_member *member, const td_model *model, stand_in by)
{
    const char *name = member->file.name;
    if (td_is_quant_config_file(name))
        return by.converted->is_quantized || strcmp(name, "config.json") == 0;
    return holds_weights(member, model) &&
           (model == by.source || td_converted_replaces(by.source, model));
}

static void note_time(lister *l, const td_member *member)
{
    if (member->file.stamp.mtime.tv_sec > l->modified)
        l->modified = member->file.stamp.mtime.tv_sec;
}

static td_status add_model(lister *l, const char *folder, const td_model *model, stand_in by,
                           td_error *err)
{
    TD_TRY(td_model_hold(model, l->context->arena, err));
    for (const td_member *m = model->members; m < model->members + model->member_count; m++) {
        note_time(l, m);
        bool is_offered = model->code == TD_OK || m < model->members + model->weight_count;
        is_offered &=
            !(l->query->branch->adapter && is_unmerged_copy(model) && holds_weights(m, model));
        if (is_offered && (!by.converted || !is_superseded(m, model, by)))
            TD_TRY(add_stored(l, folder, model, m, err));
    }
    return TD_OK;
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

static td_converted_query query_for(const td_revision_query *query, const td_model *model)
{
    return (td_converted_query){model, query->branch->adapter, query->branch->dtype,
                                query->portable};
}

static td_status add_converted(stand_in *made, lister *l, const char *folder,
                               const td_directory *directory, const td_model *model, td_error *err)
{
    const td_converted *converted;
    td_converted_query query = query_for(l->query, model);
    if (td_converted_get(&converted, l->context, &query, err) != TD_OK ||
        check_named_weights(directory, converted->named_weights, err) != TD_OK) {
        td_branch_refuse(err);
        return td_error_context(err, "model '%.300s'", model->id);
    }
    l->converted_count++;
    for (size_t i = 0; i < converted->file_count; i++) {
        const td_converted_file *file = &converted->files[i];
        td_repo_entry entry = {
            .bytes = file->view->length, .model = model, .converted = file->view};
        memcpy(entry.tag, file->tag, sizeof file->tag);
        TD_TRY(add_entry(l, &entry, folder, file->name, err));
    }
    *made = (stand_in){converted, model};
    return TD_OK;
}

/* A broken model's weights stay listed, and downloading them fails. Otherwise a client would get an
 * incomplete repo without noticing. */
static bool is_being_replaced(const td_model *model)
{
    bool is_changing = model->code == TD_MODEL_CHANGED;
    for (size_t i = 0; i < model->weight_count; i++)
        is_changing |= model->members[i].file.stamp.has_writer;
    return is_changing && model->history.served;
}

/* The modules of sentence-transformers stay as stored: it takes their configs as arguments, and
 * would fail on a dtype. An adapter is merged only into the base's own weights. */
static bool converts_child(const td_branch *branch, const td_directory *parent,
                           const td_directory *child)
{
    return !branch->adapter && (!child->is_part || parent->is_pipeline);
}

/* `folder` is "" or ends in '/'. Weights below the top that cannot be converted stay as stored. */
static td_status add_directory(lister *l, const char *folder, const td_directory *directory,
                               bool converts, td_error *err)
{
    const td_branch *branch = l->query->branch;
    stand_in converted = {0};
    if (converts) {
        td_status status =
            td_converted_check(directory->main, err) == TD_OK
                ? add_converted(&converted, l, folder, directory, directory->main, err)
                : td_branch_refuse(err);
        bool is_needed =
            directory == branch->directory && (!directory->is_pipeline || branch->adapter);
        if (status != TD_OK && (is_needed || status != TD_MODEL_NOT_FOUND))
            return status;
    }
    for (size_t i = 0; i < directory->model_count; i++)
        if (directory->models[i]->code == TD_OK || is_being_replaced(directory->models[i]))
            TD_TRY(add_model(l, folder, directory->models[i], converted, err));
    if (directory->side_files)
        TD_TRY(add_model(l, folder, directory->side_files, (stand_in){0}, err));

    const td_directory *child;
    SLIST_FOREACH (child, &directory->children, sibling) {
        const char *below = td_arena_printf(l->context->arena, "%s%s/", folder, child->self.name);
        TD_TRY(below ? add_directory(l, below, child,
                                     converts && converts_child(branch, directory, child), err)
                     : td_fail_memory(err));
    }
    return TD_OK;
}

/* Any config or tokenizer beside a GGUF is another model's, or may contradict those made from it.
 */
static td_status add_gguf(lister *l, const td_model *model, td_error *err)
{
    TD_TRY(add_converted(&(stand_in){0}, l, "", l->query->branch->directory, model, err));
    TD_TRY(td_model_hold(model, l->context->arena, err));
    for (const td_member *m = model->members; m < model->members + model->member_count; m++) {
        note_time(l, m);
        if (td_matches_any(m->file.name, "README* LICENSE*"))
            TD_TRY(add_stored(l, "", model, m, err));
    }
    return TD_OK;
}

/* An adapter that was saved with a tokenizer was trained with it, perhaps with more tokens. If it
 * has no vocabulary, but only settings or a chat template, the base's other files are still needed.
 */
static td_status use_tokenizer_of(lister *l, const td_model *adapter, td_error *err)
{
    static const char settings[] =
        "tokenizer_config.json special_tokens_map.json added_tokens.json chat_template*";
    bool has_vocabulary = false;
    for (const td_member *m = adapter->members; m < adapter->members + adapter->member_count; m++)
        has_vocabulary |=
            td_is_tokenizer_file(m->file.name) && !td_matches_any(m->file.name, settings);
    td_repo_entry *entries = TD_ITEMS(&l->entries, td_repo_entry);
    size_t kept = 0;
    for (size_t i = 0; i < TD_ITEM_COUNT(&l->entries, td_repo_entry); i++) {
        const char *path = entries[i].path;
        if (strchr(path, '/') || !td_is_tokenizer_file(path) ||
            !(has_vocabulary || td_model_file(adapter, td_text_of(path))))
            entries[kept++] = entries[i];
    }
    td_buffer_truncate(&l->entries, kept * sizeof *entries);
    TD_TRY(td_model_hold(adapter, l->context->arena, err));
    for (const td_member *m = adapter->members; m < adapter->members + adapter->member_count; m++) {
        note_time(l, m);
        if (td_is_tokenizer_file(m->file.name))
            TD_TRY(add_stored(l, "", adapter, m, err));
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

static const td_repo_entry *entry_at(const lister *l, size_t at)
{
    return &TD_ITEMS(&l->entries, td_repo_entry)[at];
}

/* Covers the files from `first` on whose paths share the first `length` bytes of its path. */
static td_status tag_files(char tag[TD_TAG_DIGITS + 1], const lister *l, size_t first, size_t end,
                           size_t length, td_error *err)
{
    td_hash hash = td_hash_begin();
    for (size_t i = first; i < end; i++) {
        const td_repo_entry *file = entry_at(l, i);
        if (strncmp(file->path, entry_at(l, first)->path, length) != 0)
            break;
        td_hash_field(&hash, file->path, strlen(file->path));
        td_hash_bytes(&hash, file->tag, strlen(file->tag));
    }
    return td_hash_end_tag(tag, &hash, err);
}

/* Appends an entry for each folder in a file's path that the previous file is not in. */
static td_status add_folders(lister *l, size_t files, td_error *err)
{
    for (size_t i = 0; i < files; i++) {
        const char *path = entry_at(l, i)->path;
        for (const char *slash = path; (slash = strchr(slash, '/')); slash++) {
            size_t length = (size_t)(slash - path);
            if (i && strncmp(entry_at(l, i - 1)->path, path, length + 1) == 0)
                continue;
            td_repo_entry folder = {.path = td_arena_text(l->context->arena, path, length)};
            TD_TRY(tag_files(folder.tag, l, i, files, length + 1, err));
            td_buffer_append(&l->entries, &folder, sizeof folder);
        }
    }
    TD_TRY(td_arena_check(l->context->arena, err));
    return td_buffer_check(&l->entries, err);
}

static td_status list_entries(td_revision *revision, lister *l, td_error *err)
{
    const td_revision_query *query = l->query;
    const td_branch *branch = query->branch;
    bool converts = branch->number != 0;
    TD_TRY(branch->gguf ? add_gguf(l, branch->gguf, err)
                        : add_directory(l, "", branch->directory, converts, err));
    if (converts && !l->converted_count)
        return td_fail(err, TD_MODEL_NOT_FOUND, "none of its parts can be converted");
    if (branch->adapter)
        TD_TRY(use_tokenizer_of(l, branch->adapter, err));
    const td_model *model = branch->gguf ? branch->gguf : branch->directory->main;
    revision->model = model && model->code == TD_OK ? model : NULL;
    revision->adapter = branch->adapter;
    revision->dtype = branch->dtype;
    revision->is_converted = converts;
    sort_without_repeats(&l->entries);
    size_t files = TD_ITEM_COUNT(&l->entries, td_repo_entry);
    TD_TRY(tag_files(revision->commit, l, 0, files, 0, err));
    TD_TRY(td_branch_mark_commit(revision->commit, branch, err));
    /* A client that shares the served cache writes the commit into refs/main, so a snapshot keeps
     * its real one. An edited one does not, or a client would mix the new files with its old ones.
     */
    revision->is_snapshot =
        branch->directory->commit && !converts && (query->is_asked_by_commit || !l->is_edited);
    if (revision->is_snapshot)
        memcpy(revision->commit, branch->directory->commit, TD_COMMIT_DIGITS);
    TD_TRY(add_folders(l, files, err));
    sort_without_repeats(&l->entries);
    return TD_OK;
}

static td_status make_revision(void *plan, const td_context *context, const void *query,
                               td_error *err)
{
    td_revision *revision = plan;
    lister l = {query, .context = context};
    td_status status = list_entries(revision, &l, err);
    const td_branch *branch = l.query->branch;
    revision->branch = td_arena_printf(context->arena, "%s", branch->name);
    revision->pin = branch->pin ? td_arena_printf(context->arena, "%s", branch->pin) : NULL;
    revision->modified = l.modified;
    revision->entries = TD_ITEMS(&l.entries, td_repo_entry);
    revision->count = TD_ITEM_COUNT(&l.entries, td_repo_entry);
    TD_TRY(td_arena_adopt(context->arena, &l.entries, err));
    return status;
}

static void hash_query(td_hash *hash, const void *what)
{
    const td_revision_query *query = what;
    const td_branch *branch = query->branch;
    uint64_t fields[] = {(uintptr_t)branch->gguf, (uintptr_t)branch->adapter, branch->dtype,
                         query->portable, query->is_asked_by_commit};
    td_hash_bytes(hash, branch->directory->fingerprint, TD_TAG_DIGITS);
    td_hash_bytes(hash, fields, sizeof fields);
    td_hash_field(hash, branch->pin, branch->pin ? strlen(branch->pin) : 0);
    td_hash_bytes(hash, branch->name, strlen(branch->name));
}

static uint64_t converted_memory(const td_revision_query *query, const td_model *model)
{
    td_converted_query converted = query_for(query, model);
    return td_converted_memory(&converted);
}

static uint64_t directory_memory(const td_revision_query *query, const td_directory *directory,
                                 bool converts)
{
    uint64_t bytes = 0;
    if (converts && td_converted_check(directory->main, &(td_error){0}) == TD_OK)
        bytes += converted_memory(query, directory->main);
    const td_directory *child;
    SLIST_FOREACH (child, &directory->children, sibling)
        bytes += directory_memory(query, child,
                                  converts && converts_child(query->branch, directory, child));
    return bytes;
}

static uint64_t revision_memory(const void *what)
{
    enum { BYTES_FOR_A_FILE = 2 * sizeof(td_repo_entry) + 128 };
    const td_revision_query *query = what;
    const td_branch *branch = query->branch;
    return branch->gguf ? converted_memory(query, branch->gguf)
                        : branch->directory->file_count * BYTES_FOR_A_FILE +
                              directory_memory(query, branch->directory, branch->number != 0);
}

td_status td_revision_get(const td_revision **revision, const td_context *context,
                          const td_revision_query *query, td_error *err)
{
    static const td_plan_kind kind = {sizeof **revision, hash_query, revision_memory,
                                      make_revision};
    const void *plan;
    TD_TRY(td_plan_get(&plan, context, &kind, query, err));
    *revision = plan;
    return TD_OK;
}

static int path_order(const void *path, const void *entry)
{
    return td_text_compare(*(const td_text *)path,
                           td_text_of(((const td_repo_entry *)entry)->path));
}

const td_repo_entry *td_revision_entry(const td_revision *revision, td_text path)
{
    size_t count = revision->count;
    return count ? bsearch(&path, revision->entries, count, sizeof(td_repo_entry), path_order)
                 : NULL;
}
