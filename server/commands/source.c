#include "server/commands/source.h"

#include <stdlib.h>

#include "core/base/log.h"
#include "core/catalog/scan.h"
#include "core/formats/registry.h"
#include "core/hub/check.h"
#include "core/json/parse.h"
#include "core/model/side_json.h"
#include "server/commands/disk.h"
#include "server/daemon/setup.h"

enum { MAX_NAMES_SHOWN = 20, MAX_JSON_BYTES = 64 << 20 };

static const td_root *root_of(const td_source *source)
{
    return TD_ITEMS(&source->roots.served, td_root);
}

/* ---- Models ---- */

static bool is_in_run_folder(const char *id)
{
    for (td_text part, rest = td_text_of(id); td_text_next(&part, &rest, '/') && rest.data;)
        if (td_is_run_folder(td_path_of("%.*s", (int)part.length, part.data).text))
            return true;
    return false;
}

/* The daemon would leave a broken model out, but a version that lacks one cannot be mended later.
 * An index without any shard is harmless: those who download *.json and *.safetensors get one. */
static td_status refuse_broken_models(const td_snapshot *snapshot, td_error *err)
{
    for (size_t i = 0; i < snapshot->model_count; i++) {
        const td_model *model = snapshot->models[i];
        bool is_bare_index = !model->weight_count && td_index_extension(td_base_name(model->id));
        if (model->code != TD_OK && !is_in_run_folder(model->id) &&
            (!is_bare_index || snapshot->model_count == snapshot->broken_count))
            return td_fail(err, model->code, "model '%.300s': %s", model->id, model->message);
    }
    return TD_OK;
}

/* *directory is borrowed from *snapshot, which must be released after a failure too. */
static td_status scan(td_snapshot **snapshot, const td_directory **directory,
                      const td_source *source, td_error *err)
{
    TD_TRY(td_scan_roots(snapshot, &(td_scan_options){.roots = &source->roots}, err));
    TD_TRY(refuse_broken_models(*snapshot, err));
    const td_repo *repos = TD_ITEMS(&(*snapshot)->repos, td_repo);
    const char *inner = NULL;
    for (size_t i = 0; i < TD_ITEM_COUNT(&(*snapshot)->repos, td_repo); i++) {
        if (!repos[i].directory->is_repo)
            continue;
        *directory = repos[i].directory;
        if (strcmp((*directory)->self.path, root_of(source)->directory) == 0)
            return td_repo_check(*directory, false, err);
        inner = inner ? inner : (*directory)->self.path;
    }
    if (inner)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "'%.300s' is not a model's folder; name one inside it, such as %.600s",
                       source->path, inner);
    return td_fail(err, TD_MODEL_NOT_FOUND,
                   "'%.300s' holds no tensors in a format that tensord reads", source->path);
}

static int id_order(const void *a, const void *b)
{
    return strcmp((*(const td_model *const *)a)->id, (*(const td_model *const *)b)->id);
}

static td_status list_models(td_source *source, td_error *err)
{
    td_buffer *list = &source->models;
    for (size_t i = 0; i < source->revision->count; i++) {
        const td_model *model = source->revision->entries[i].model;
        if (model && model->tensor_count)
            td_buffer_append(list, &model, sizeof(td_model *));
    }
    td_buffer_sort(list, sizeof(td_model *), id_order);
    const td_model **models = TD_ITEMS(list, const td_model *);
    size_t kept = 0;
    for (size_t i = 0; i < TD_ITEM_COUNT(list, td_model *); i++)
        if (!kept || models[kept - 1] != models[i])
            models[kept++] = models[i];
    td_buffer_truncate(list, kept * sizeof(td_model *));
    TD_TRY(td_buffer_check(list, err));
    return kept ? TD_OK
                : td_fail(err, TD_MODEL_NOT_FOUND,
                          "'%.300s' has no weights that a repo would offer", source->path);
}

/* ---- Side files ---- */

static td_status check_json(const td_repo_entry *entry, td_error *err)
{
    char *text = malloc(entry->bytes + 1);
    td_status status =
        text ? td_file_read_start(text, entry->file, entry->bytes, err) : td_fail_memory(err);
    json_t *nothing; /* with no budget, the text is checked and no tree is built */
    td_json_error error = {0};
    if (status == TD_OK)
        status = td_json_parse(&nothing, &error, (td_text){text, entry->bytes},
                               JSON_DECODE_ANY | TD_JSON_PYTHON_NUMBERS, 0, err);
    free(text);
    if (error.failure == TD_JSON_INVALID)
        return td_fail(err, TD_INVALID_MODEL,
                       "%.400s is not valid JSON (line %zu: %s); copy it again, or correct it",
                       entry->path, error.line, error.text);
    return status;
}

static td_status check_files(const td_revision *revision, td_error *err)
{
    for (const td_repo_entry *e = revision->entries; e < revision->entries + revision->count; e++) {
        if (e->file)
            TD_TRY(td_file_check_closed(e->file, err));
        if (e->file && td_ends_with(e->path, ".json") && e->bytes <= MAX_JSON_BYTES)
            TD_TRY(check_json(e, err));
    }
    return TD_OK;
}

static bool has_model_in(const td_source *source, const char *folder)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&source->models, td_model *); i++)
        if (td_starts_with(TD_ITEMS(&source->models, const td_model *)[i]->id,
                           td_path_of("%s/", folder).text))
            return true;
    return false;
}

/* A part is listed as "unet": ["diffusers", "UNet2DConditionModel"]; an unused one has nulls. */
static bool lacks_part(const td_source *source, const char *name, const json_t *part)
{
    const char *library = json_string_value(json_array_get(part, 0));
    const char *class_name = json_string_value(json_array_get(part, 1));
    if (!library || !class_name || !td_matches_any(library, "diffusers transformers"))
        return false;
    return td_matches_any(class_name, "*Model* Autoencoder*")
               ? !has_model_in(source, name)
               : !td_revision_entry(source->revision, td_text_of(name));
}

static td_status check_pipeline(const td_source *source, td_error *err)
{
    const td_repo_entry *entry =
        td_revision_entry(source->revision, td_text_of("model_index.json"));
    json_t *index = NULL, *part;
    if (entry && entry->model)
        TD_TRY(td_side_json_read(&index, entry->model, entry->path, err));
    td_status status = TD_OK;
    const char *name;
    json_object_foreach(index, name, part) if (lacks_part(source, name, part)) status =
        td_fail(err, TD_INVALID_MODEL,
                "model_index.json names the part %.200s, whose files are missing; "
                "copy them, or set the part to [null, null]",
                name);
    json_decref(index);
    return status;
}

/* ---- What is left out ---- */

typedef struct omissions {
    const td_source *source;
    td_link_rule links;
    td_buffer names;
    size_t count;
} omissions;

static bool goes_with_weights(const char *name)
{
    return td_is_side_file(name) || td_is_training_file(name) || td_ends_with(name, ".py");
}

/* A source that is a single file has nothing to do with other weights beside it. */
static td_status refuse_unfinished_copy(const omissions *o, const FTSENT *entry, const char *name,
                                        td_error *err)
{
    td_text target = td_temporary_file_target(entry->fts_name);
    if (!target.data)
        return TD_OK;
    td_path final = td_path_of("%.*s", (int)target.length, target.data);
    bool may_be_weights =
        !target.length || td_index_extension(final.text) || td_importer_by_name(final.text);
    if (!goes_with_weights(final.text) && (!may_be_weights || root_of(o->source)->only))
        return TD_OK;
    return td_fail(err, TD_MODEL_CHANGED,
                   "%.400s shows that files are still being copied; let the copy finish, or delete "
                   "that file if it was given up",
                   name);
}

static td_status refuse_lost_link(const omissions *o, const FTSENT *entry, const char *name,
                                  td_error *err)
{
    char holder[PATH_MAX], target[PATH_MAX];
    if (entry->fts_info != FTS_SL || !goes_with_weights(entry->fts_name))
        return TD_OK;
    int folder_length = (int)(entry->fts_pathlen - entry->fts_namelen);
    if (!realpath(td_path_of("%.*s", folder_length, entry->fts_path).text, holder) ||
        !realpath(entry->fts_path, target))
        return td_fail(err, TD_INVALID_MODEL,
                       "%.400s is a symbolic link that leads nowhere; restore its target", name);
    if (td_link_judge(&o->links, holder, target) != TD_LINK_ALLOWED)
        return td_fail(err, TD_INVALID_MODEL,
                       "%.400s is a symbolic link that leads out of the source, or to something "
                       "hidden; copy the file, or add --allow-links-to %.*s",
                       name, (int)(td_base_name(target) - target), target);
    return TD_OK;
}

static td_status note_omission(void *context, FTSENT *entry, const char *name, td_error *err)
{
    omissions *o = context;
    if (td_revision_entry(o->source->revision, td_text_of(name)))
        return TD_OK;
    TD_TRY(refuse_unfinished_copy(o, entry, name, err));
    TD_TRY(refuse_lost_link(o, entry, name, err));
    entry->fts_number = entry->fts_info == FTS_D;
    if (o->count++ < MAX_NAMES_SHOWN)
        td_buffer_printf(&o->names, "%s%s%s", o->count > 1 ? ", " : "", name,
                         entry->fts_info == FTS_D ? "/" : "");
    return TD_OK;
}

static td_status log_omissions(const td_source *source, td_error *err)
{
    omissions o = {.source = source};
    td_status status = td_link_rule_init(&o.links, &source->roots, err);
    if (status == TD_OK)
        status = td_walk_tree(root_of(source)->directory, note_omission, &o, err);
    if (o.count > MAX_NAMES_SHOWN)
        td_buffer_printf(&o.names, " and %zu more", o.count - MAX_NAMES_SHOWN);
    if (status == TD_OK && o.count)
        td_log("leaving out what is not part of the repo: %s", td_buffer_text(&o.names));
    td_buffer_free(&o.names);
    td_link_rule_free(&o.links);
    return status;
}

/* ---- The source ---- */

td_status td_source_open(td_source *source, const char *path, const td_config *config,
                         const td_context *context, td_error *err)
{
    source->path = path;
    TD_TRY(td_gather_roots(&source->roots, config, &path, 1, err));
    TD_TRY(scan(&source->snapshot, &source->directory, source, err));
    td_branch branch;
    TD_TRY(td_branch_find(&branch, context, source->snapshot, source->directory, td_text_of("main"),
                          err));
    TD_TRY(
        td_revision_get(&source->revision, context, &(td_revision_query){.branch = &branch}, err));
    TD_TRY(list_models(source, err));
    TD_TRY(check_files(source->revision, err));
    if (!root_of(source)->only)
        TD_TRY(check_pipeline(source, err));
    return log_omissions(source, err);
}

/* A second scan also finds a file that is new, or that the first missed through a passing error. */
td_status td_source_verify(const td_source *source, td_error *err)
{
    td_snapshot *snapshot = NULL;
    const td_directory *directory = source->directory;
    td_status status = td_repo_check(directory, false, err);
    if (status == TD_OK)
        status = scan(&snapshot, &directory, source, err);
    if (status == TD_OK && strcmp(directory->fingerprint, source->directory->fingerprint) != 0)
        status =
            td_fail(err, TD_STALE_FILE,
                    "'%.300s' is changing on disk; publish it once it is written", source->path);
    td_snapshot_unref(snapshot);
    return status;
}

void td_source_free(td_source *source)
{
    td_buffer_free(&source->models);
    td_snapshot_unref(source->snapshot);
    td_roots_free(&source->roots);
}
