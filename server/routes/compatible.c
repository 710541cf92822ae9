/* What a model is, and whether a delta fits a base or a family. */
#include "server/routes/compatible.h"

#include "core/base/json.h"
#include "server/http/reply.h"
#include "server/routes/routes.h"

static json_t *size_if_known(uint64_t size)
{
    return size ? json_integer((json_int_t)size) : json_null();
}

json_t *td_describe_kind(json_t *summary, const td_kind *kind)
{
    summary = td_json_with(summary, "kind", td_json_string(kind->name));
    summary = td_json_with(summary, "why", td_json_string(kind->why));
    summary = td_json_with(summary, "kind_source", td_json_string(td_kind_source(kind)));
    if (!kind->layers)
        return summary;
    summary = td_json_with(summary, "layers", size_if_known(kind->layers));
    summary = td_json_with(summary, "width", size_if_known(kind->width));
    return td_json_with(summary, "vocabulary_size", size_if_known(kind->vocabulary));
}

static json_t *count(const td_fit *fit, size_t value)
{
    return fit->has_counts ? json_integer((json_int_t)value) : json_null();
}

json_t *td_describe_fit(const td_fit *fit)
{
    json_t *verdict =
        fit->verdict == TD_UNSURE ? json_null() : json_boolean(fit->verdict == TD_FITS);
    json_t *answer = td_json_with(json_object(), "compatible", verdict);
    answer = td_json_with(answer, "why", td_json_text(td_text_in(&fit->why)));
    answer = td_json_with(answer, "matched", count(fit, td_fit_matched(fit)));
    answer = td_json_with(answer, "targets", count(fit, td_fit_targets(fit)));
    answer = td_json_with(answer, "wrong_shape",
                          count(fit, fit->counts[TD_WRONG_SHAPE] + fit->counts[TD_WIDENS_INPUT]));
    answer = td_json_with(answer, "absent", count(fit, fit->counts[TD_ABSENT]));
    return td_json_with(answer, "skipped", count(fit, fit->counts[TD_SKIPPED]));
}

/* The router checks only the model in the path. It rescans and asks again on TD_STALE_FILE. */
static td_status find_base(td_model **base, const td_request *request, td_text name, td_error *err)
{
    if (td_snapshot_resolve(base, request->snapshot, name, err) != TD_OK)
        return td_error_context(err, "base=");
    td_status status = td_model_verify(*base, err);
    if ((*base)->code != TD_OK && status != TD_STALE_FILE)
        status = td_fail(err, (*base)->code, "%s", (*base)->message);
    return status == TD_OK ? TD_OK : td_error_context(err, "base '%.300s'", (*base)->id);
}

static td_status judge(td_fit *fit, const td_request *request, td_error *err)
{
    td_text name = td_request_param(request, "base"), family = td_request_param(request, "family");
    if (!name.length == !family.length)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "give either base=, a model's id, or family=, such as family=sdxl");
    if (family.length)
        return td_fit_family(fit, request->model, family.data, err);
    td_model *base;
    TD_TRY(find_base(&base, request, name, err));
    return td_fit_base(fit, request->model, base, err);
}

td_status td_route_compatible(td_request *request, td_error *err)
{
    td_fit fit = {0};
    td_status status = judge(&fit, request, err);
    if (status == TD_OK)
        status = td_reply_json(request, td_describe_fit(&fit), err);
    td_buffer_free(&fit.why);
    return status;
}
