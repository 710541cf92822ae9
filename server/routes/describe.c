#include "server/routes/describe.h"

#include <limits.h>
#include <stdio.h>

#include "core/json/json.h"
#include "server/http/response.h"

static json_t *number(uint64_t value)
{
    return json_integer((json_int_t)value);
}

static json_t *number_if_known(uint64_t size)
{
    return size ? number(size) : json_null();
}

static json_t *with_kind(json_t *summary, const td_kind *kind)
{
    summary = td_json_with(summary, "kind", td_json_string(kind->name));
    summary = td_json_with(summary, "why", td_json_string(kind->why));
    summary = td_json_with(summary, "kind_source", td_json_string(td_kind_source(kind)));
    if (!kind->layers)
        return summary;
    summary = td_json_with(summary, "layers", number_if_known(kind->layers));
    summary = td_json_with(summary, "width", number_if_known(kind->width));
    return td_json_with(summary, "vocabulary_size", number_if_known(kind->vocabulary));
}

/* The id that a model in main's snapshot will have once main has moved on. Until then it is an
 * alias, which may also fit a copy in another cache. */
static json_t *with_pinned_id(json_t *summary, const td_snapshot *snapshot, const td_model *model,
                              const td_repo *repo)
{
    char id[PATH_MAX];
    snprintf(id, sizeof id, "%s@%s%s", repo->place, repo->directory->pin,
             model->id + strlen(repo->place));
    td_model *found;
    bool fits = td_snapshot_has_alias(snapshot, td_text_of(id)) &&
                td_snapshot_resolve(&found, snapshot, td_text_of(id), &(td_error){0}) == TD_OK &&
                found == model;
    return fits ? td_json_with(summary, "pinned_id", td_json_string(id)) : summary;
}

static json_t *with_repo(json_t *summary, const td_snapshot *snapshot, const td_model *model)
{
    const td_repo *repo = td_repo_of(snapshot, model);
    summary = td_json_with(summary, "repo", repo ? td_json_text(td_repo_id(repo)) : json_null());
    if (repo && repo->pin)
        return td_json_with(summary, "repo_revision", td_json_string(repo->pin));
    return repo && repo->directory->pin ? with_pinned_id(summary, snapshot, model, repo) : summary;
}

static json_t *summarise(const td_snapshot *snapshot, const td_model *model)
{
    json_t *names = json_array(), *dtypes = json_object();
    const td_alias *aliases;
    size_t alias_count = td_snapshot_aliases_of(&aliases, snapshot, model);
    for (size_t i = 0; i < alias_count; i++)
        if (!aliases[i].is_pin)
            names = td_json_push(names, td_json_string(aliases[i].name));
    for (size_t i = 0; i < model->dtype_count; i++)
        dtypes = td_json_with(dtypes, model->dtypes[i].name, number(model->dtypes[i].tensors));

    json_t *summary = td_json_with(json_object(), "id", td_json_string(model->id));
    summary = td_json_with(summary, "aliases", names);
    summary = with_repo(summary, snapshot, model);
    summary = td_json_with(summary, "format", td_json_string(model->format));
    summary = td_json_with(summary, "status", json_string(model->code == TD_OK ? "ok" : "error"));
    summary = td_json_with(summary, "tensor_count", number(model->tensor_count));
    summary = td_json_with(summary, "parameters", number(model->parameters));
    summary = td_json_with(summary, "bytes", number(model->bytes));
    summary = td_json_with(summary, "dtypes", dtypes);
    summary = with_kind(summary, &model->kind);
    summary = td_json_with(summary, "revision", json_string(model->revision));
    if (model->code != TD_OK)
        summary = td_json_with(summary, "error", td_error_json(model->code, model->message));
    return summary;
}

json_t *td_describe_warnings(const td_model *model)
{
    json_t *warnings = json_array();
    for (size_t i = 0; i < model->warning_count; i++)
        warnings = td_json_push(warnings, td_json_string(model->warnings[i]));
    return warnings;
}

json_t *td_describe_model(const td_snapshot *snapshot, const td_model *model)
{
    json_t *files = json_array();
    for (size_t i = 0; i < model->member_count; i++) {
        const td_file *file = &model->members[i].file;
        files = td_json_push(files, json_pack("{soso}", "path", td_json_string(file->name), "bytes",
                                              number(file->stamp.size)));
    }

    json_t *detail = td_json_with(summarise(snapshot, model), "files", files);
    detail = td_json_with(detail, "warnings", td_describe_warnings(model));
    detail = td_json_with(detail, "format_version", number_if_known(model->version));
    return td_json_with(detail, "alignment", number_if_known(model->alignment));
}

td_status td_describe_catalog(td_listing *listing, const td_snapshot *snapshot, const char *kind,
                              td_request *request, td_error *err)
{
    td_listing_begin(listing, "models");
    for (size_t i = 0; i < snapshot->model_count; i++) {
        const td_model *model = snapshot->models[i];
        if ((!kind || td_kind_matches(&model->kind, kind)) &&
            td_listing_includes(listing, td_text_of(model->id)))
            td_json_append(&listing->text, summarise(snapshot, model));
        if (request)
            TD_TRY(td_request_admit_text(request, &listing->text, err));
    }
    td_listing_end(listing);
    return TD_OK;
}

static json_t *count(const td_fit *fit, size_t value)
{
    return fit->has_counts ? number(value) : json_null();
}

json_t *td_describe_fit(const td_fit *fit)
{
    json_t *verdict =
        fit->verdict == TD_UNSURE ? json_null() : json_boolean(fit->verdict == TD_FITS);
    json_t *json = td_json_with(json_object(), "compatible", verdict);
    json = td_json_with(json, "why", td_json_text(td_text_in(&fit->why)));
    json = td_json_with(json, "matched", count(fit, td_fit_matched(fit)));
    json = td_json_with(json, "targets", count(fit, td_fit_targets(fit)));
    json = td_json_with(json, "wrong_shape",
                        count(fit, fit->counts[TD_WRONG_SHAPE] + fit->counts[TD_WIDENS_INPUT]));
    json = td_json_with(json, "absent", count(fit, fit->counts[TD_ABSENT]));
    return td_json_with(json, "skipped", count(fit, fit->counts[TD_SKIPPED]));
}
