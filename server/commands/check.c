/* tensord check: reads every tensor of every model, and reports on each model as it is done. */
#include "core/stats/check.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/catalog/scan.h"
#include "core/formats/zip.h"
#include "core/json/json.h"
#include "server/commands/commands.h"
#include "server/commands/progress.h"
#include "server/routes/describe.h"
#include "server/routes/long_work.h"

typedef struct checker {
    bool json;
    td_roots roots;
    td_snapshot *snapshot;
    td_engine engine;
    td_arena plans; /* of the model that is being checked */
    td_check *batch;
    td_buffer text; /* not yet printed */
    size_t faulty_models;

    pthread_mutex_t progress_lock;
    td_progress progress;
    uint64_t bytes_read;
} checker;

/* Of one model's tensors. */
typedef struct totals {
    size_t read, faulty, undecoded;
    td_error error; /* why they cannot be listed, unless the code is TD_OK */
} totals;

static void show_progress(void *context, uint64_t bytes)
{
    checker *c = context;
    pthread_mutex_lock(&c->progress_lock);
    c->bytes_read += bytes;
    td_progress_update(&c->progress, c->bytes_read);
    pthread_mutex_unlock(&c->progress_lock);
}

static double largest_magnitude(const td_summary *summary)
{
    return summary->min <= summary->max ? fmax(fabs(summary->min), fabs(summary->max)) : NAN;
}

/* ---- As lines ---- */

static void begin_line(td_buffer *text, const td_model *model)
{
    td_append_printable(text, td_text_of(model->id));
    td_buffer_puts(text, ": ");
}

static void append_findings(td_buffer *text, const td_check *item)
{
    const td_summary *summary = &item->summary;
    if (summary->nan)
        td_buffer_printf(text, "%" PRIu64 " NaN, ", summary->nan);
    if (summary->inf)
        td_buffer_printf(text, "%" PRIu64 " infinite, ", summary->inf);
    if (summary->nan || summary->inf) {
        td_buffer_puts(text, "the first at ");
        td_summary_append_index(text, summary, &item->outline);
        td_buffer_puts(text, summary->f16_overflow ? "; " : "");
    }
    if (summary->f16_overflow)
        td_buffer_printf(text, "%" PRIu64 " would overflow f16, with magnitudes up to %g",
                         summary->f16_overflow, largest_magnitude(summary));
}

static void append_tensor_line(td_buffer *text, const td_check *item)
{
    begin_line(text, item->subject.entry.model);
    td_append_printable(text, item->subject.entry.name);
    td_buffer_puts(text, ": ");
    if (item->error.code == TD_OK) {
        append_findings(text, item);
    } else {
        td_buffer_puts(text, td_check_is_undecoded(item) ? "read, but not decoded: " : "broken: ");
        td_append_printable(text, td_text_of(item->error.message));
    }
    td_buffer_puts(text, "\n");
}

static void append_model_lines(td_buffer *text, const td_model *model, const totals *t)
{
    for (size_t i = 0; i < model->warning_count; i++) {
        begin_line(text, model);
        td_buffer_puts(text, "warning: ");
        td_append_printable(text, td_text_of(model->warnings[i]));
        td_buffer_puts(text, "\n");
    }
    begin_line(text, model);
    if (t->error.code != TD_OK) {
        td_buffer_puts(text, "broken: ");
        td_append_printable(text, td_text_of(t->error.message));
    } else {
        if (t->faulty)
            td_buffer_printf(text, "faults in %zu of ", t->faulty);
        else
            td_buffer_puts(text, "ok, ");
        td_buffer_printf(text, "%zu tensor%s", t->read, t->read == 1 ? "" : "s");
    }
    if (t->undecoded)
        td_buffer_printf(text, " (%zu not decoded)", t->undecoded);
    td_buffer_puts(text, "\n");
}

/* ---- As JSON ---- */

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
        td_append_figure(text, "max_abs", largest_magnitude(summary));
    }
    td_buffer_puts(text, "}");
}

static void begin_model_json(td_buffer *text, const td_model *model, bool first)
{
    td_buffer_puts(text, first ? "\n{\"id\":" : ",\n{\"id\":");
    td_json_append(text, td_json_string(model->id));
    td_buffer_puts(text, ",\"tensors\":[");
}

static void end_model_json(td_buffer *text, const td_model *model, const totals *t)
{
    const char *status = t->error.code != TD_OK ? "error" : t->faulty ? "faulty" : "ok";
    td_buffer_printf(text, "],\"status\":\"%s\",\"tensors_read\":%zu,\"warnings\":", status,
                     t->read);
    td_json_append(text, td_describe_warnings(model));
    if (t->error.code != TD_OK)
        td_append_error(text, &t->error);
    td_buffer_puts(text, "}");
}

/* ---- The run ---- */

static td_status print(checker *c, td_error *err)
{
    td_progress_clear(&c->progress);
    TD_TRY(td_print(&c->text, err));
    td_buffer_truncate(&c->text, 0);
    return TD_OK;
}

static td_status check_tensors(totals *t, checker *c, td_model *model, td_error *err)
{
    td_work work = {&c->engine, .cancel.caller = c, .progress = show_progress};
    td_context context = {&c->engine, .arena = &c->plans};
    const td_tensor_set *set = NULL;
    td_status status = model->code == TD_OK ? td_set_dequantized(&set, &context, model, err)
                                            : td_fail(err, model->code, "%s", model->message);
    for (size_t i = 0; status == TD_OK && i < model->member_count; i++)
        if (model->members[i].table && td_zip_verify(&model->members[i].file, err) != TD_OK)
            status = td_error_context(err, "%s", model->members[i].file.name);
    if (status != TD_OK) {
        t->error = *err;
        return TD_OK;
    }
    while (t->read < set->count) {
        size_t count = td_min(set->count - t->read, TD_BATCH_TENSORS);
        for (size_t i = 0; i < count; i++)
            c->batch[i] = (td_check){.subject.entry = td_set_at(set, t->read++)};
        TD_TRY(td_check_run(c->batch, count, &work, err));
        for (const td_check *item = c->batch; item < c->batch + count; item++) {
            t->faulty += td_check_is_faulty(item);
            t->undecoded += td_check_is_undecoded(item);
            if (td_check_is_faulty(item) || td_check_is_undecoded(item))
                (c->json ? append_tensor_json : append_tensor_line)(&c->text, item);
        }
    }
    return TD_OK;
}

static td_status check_models(checker *c, td_error *err)
{
    td_model **models = c->snapshot->models;
    uint64_t total = 0;
    for (size_t i = 0; i < c->snapshot->model_count; i++)
        total += models[i]->bytes;
    c->progress = td_progress_begin(total);

    td_buffer_puts(&c->text, c->json ? "{\"models\":[" : "");
    for (size_t i = 0; i < c->snapshot->model_count; i++) {
        totals t = {0};
        if (c->json)
            begin_model_json(&c->text, models[i], i == 0);
        TD_TRY(check_tensors(&t, c, models[i], err));
        td_arena_free(&c->plans);
        td_cache_expire(c->engine.plans, UINT64_MAX);
        (c->json ? end_model_json : append_model_lines)(&c->text, models[i], &t);
        c->faulty_models += t.error.code != TD_OK || t.faulty;
        TD_TRY(print(c, err));
    }
    if (c->json)
        td_buffer_printf(&c->text, "\n],\"faulty_models\":%zu}\n", c->faulty_models);
    return print(c, err);
}

static td_status check(checker *c, const td_config *config, td_error *err)
{
    if (!config->dirs.length)
        return td_fail(err, TD_BAD_SETTING, "name a model or a directory: tensord check PATH...");
    TD_TRY(td_prepare_scan(&c->roots, config, err));
    TD_TRY(td_scan_roots(&c->snapshot, &(td_scan_options){.roots = &c->roots}, err));
    TD_TRY(td_engine_start(&c->engine, config, NULL, err));
    c->batch = malloc(TD_BATCH_TENSORS * sizeof *c->batch);
    TD_TRY(c->batch ? check_models(c, err) : td_fail_memory(err));

    if (!c->snapshot->model_count)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "nothing was checked: no file there holds tensors in a format that tensord "
                       "reads");
    if (c->faulty_models)
        return td_fail(err, TD_INVALID_MODEL, "found faults in %zu of %zu models", c->faulty_models,
                       c->snapshot->model_count);
    return TD_OK;
}

int td_check_command(const td_config *config)
{
    checker c = {.json = config->json, .progress_lock = PTHREAD_MUTEX_INITIALIZER};
    td_error err;
    td_status status = check(&c, config, &err);
    td_progress_clear(&c.progress);
    free(c.batch);
    td_buffer_free(&c.text);
    td_arena_free(&c.plans);
    td_engine_stop(&c.engine);
    td_snapshot_unref(c.snapshot);
    td_roots_free(&c.roots);
    return td_exit_status(status, &err);
}
