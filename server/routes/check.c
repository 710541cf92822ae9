#include "server/routes/check.h"

#include <inttypes.h>
#include <math.h>

#include "core/formats/piece.h"
#include "core/formats/zip.h"
#include "core/json/json.h"
#include "server/routes/describe.h"
#include "server/routes/routes.h"

/* ---- Reading ---- */

/* A piece's record is a zip of its own, unless it is shared. */
static td_status verify_zips(const td_model *model, const td_cancel *cancel, td_error *err)
{
    for (const td_member *m = model->members; m < model->members + model->member_count; m++)
        if (m->table &&
            td_zip_verify((td_extent){&m->file, 0}, m->file.stamp.size, cancel, err) != TD_OK)
            return td_error_context(err, "%s", m->file.name);
    for (size_t i = 0; i < model->piece_count; i++) {
        const td_piece *piece = &model->pieces[i];
        td_extent record = td_model_extent_of(model, &piece->part);
        if (piece->part.bytes && piece->record_bytes && !td_piece_shares_record(piece) &&
            td_zip_verify(record, piece->record_bytes, cancel, err) != TD_OK)
            return td_error_context(err, "%.200s: the piece of '%.200s'", record.file->name,
                                    piece->part.name);
    }
    return TD_OK;
}

static td_status list_tensors(const td_tensor_set **set, const td_checker *c, const td_model *model,
                              td_error *err)
{
    if (model->code != TD_OK)
        return td_fail(err, model->code, "%s", model->message);
    TD_TRY(td_set_dequantized(set, c->context, model, err));
    return verify_zips(model, &c->work->cancel, err);
}

td_status td_check_model(td_checker *c, const td_model *model, td_append_finding_fn *append,
                         td_error *err)
{
    const td_tensor_set *set = NULL;
    td_status status = list_tensors(&set, c, model, err);
    if (status == TD_NO_MEMORY || status == TD_OVERLOADED)
        return status;
    if (status != TD_OK || !set) {
        c->error = *err;
        return td_check_cancelled(&c->work->cancel, err);
    }
    size_t room = td_min(set->count, TD_BATCH_TENSORS);
    td_check *batch = td_arena_alloc(c->context->arena, room * sizeof *batch);
    if (!batch)
        return td_fail_memory(err);
    while (c->read < set->count) {
        size_t count = td_min(set->count - c->read, room);
        for (size_t i = 0; i < count; i++) {
            batch[i] = (td_check){.subject.entry = td_set_at(set, c->read++)};
            if (c->admitted)
                TD_TRY(td_admit_subjects(c->admitted, &batch[i].subject, 1, err));
        }
        TD_TRY(td_check_run(batch, count, c->work, err));
        TD_TRY(td_check_cancelled(&c->work->cancel, err)); /* else it shows as tensors' errors */
        for (const td_check *item = batch; item < batch + count; item++) {
            c->faulty += td_check_is_faulty(item);
            if (item->error.code == TD_OK)
                c->nonfinite += item->summary.nan || item->summary.inf;
            else
                c->unreadable += td_check_is_faulty(item);
            c->undecoded += td_check_is_undecoded(item);
            if (td_check_is_faulty(item) || td_check_is_undecoded(item))
                append(c->text, item);
        }
    }
    return TD_OK;
}

/* ---- As JSON ---- */

double td_largest_magnitude(const td_summary *summary)
{
    return summary->min <= summary->max ? fmax(fabs(summary->min), fabs(summary->max)) : NAN;
}

static void append_tensor_json(td_buffer *text, const td_check *item)
{
    const td_summary *summary = &item->summary;
    td_begin_item(text, item->subject.entry.name);
    td_buffer_printf(text, ",\"fault\":%s", td_check_is_faulty(item) ? "true" : "false");
    if (item->error.code != TD_OK) {
        td_append_error(text, &item->error);
    } else {
        td_buffer_printf(text,
                         ",\"nan\":%" PRIu64 ",\"inf\":%" PRIu64 ",\"f16_overflow\":%" PRIu64
                         ",\"first_nonfinite\":",
                         summary->nan, summary->inf, summary->f16_overflow);
        td_summary_append_index(text, summary, &item->outline);
        td_append_figure(text, "max_abs", td_largest_magnitude(summary));
    }
    td_buffer_puts(text, "}");
}

td_status td_check_model_as_json(td_checker *c, const td_model *model, td_error *err)
{
    td_buffer_puts(c->text, "{\"id\":");
    td_json_append(c->text, td_json_string(model->id));
    td_buffer_puts(c->text, ",\"tensors\":[");
    TD_TRY(td_check_model(c, model, append_tensor_json, err));

    const char *status = c->error.code != TD_OK ? "error" : c->faulty ? "faulty" : "ok";
    td_buffer_printf(c->text, "],\"status\":\"%s\",\"tensors_read\":%zu,\"warnings\":", status,
                     c->read);
    td_json_append(c->text, td_describe_warnings(model));
    if (c->error.code != TD_OK)
        td_append_error(c->text, &c->error);
    td_buffer_puts(c->text, "}");
    return TD_OK;
}

/* ---- The route ---- */

static td_status run(td_long_work *w, td_error *err)
{
    const td_model *model = w->request->model;
    td_checker c = {&w->request->context, &w->work, w, .text = &w->text};
    TD_TRY(td_check_model_as_json(&c, model, err));
    /* A file that changed while it was read is no fault of the model. */
    if (model->code == TD_OK && (c.faulty || c.error.code != TD_OK) &&
        td_model_verify(model, err) == TD_STALE_FILE)
        return TD_STALE_FILE;
    return td_request_admit_text(w->request, &w->text, err);
}

td_status td_route_check(td_request *request, td_error *err)
{
    if (request->model->code == TD_MODEL_CHANGED)
        return td_fail(err, TD_MODEL_CHANGED, "%s", request->model->message);
    return td_respond_after_work(request, run, err);
}
