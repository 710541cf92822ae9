/* tensord check: reads every tensor of every model, and reports on each model as it is done. */
#include <ctype.h>
#include <stdlib.h>

#include "core/base/log.h"
#include "core/base/util.h"
#include "core/catalog/scan.h"
#include "core/json/json.h"
#include "server/commands/commands.h"
#include "server/commands/findings.h"
#include "server/commands/progress.h"

typedef struct checker {
    bool json;
    td_roots roots;
    td_snapshot *snapshot;
    td_model **models; /* in the order of checking */
    td_engine engine;
    td_arena plans; /* of the model that is being checked */
    td_buffer text; /* not yet printed */
    size_t tensors_read, faulty_models;
    const char *first_faulty; /* an id; or NULL */
    td_progress progress;
} checker;

/* ---- The order of models ---- */

/* Takes the digits at *text, and gives them without leading zeros. */
static td_text take_number(const char **text)
{
    const char *digits = *text + strspn(*text, "0");
    *text = digits + strspn(digits, "0123456789");
    return (td_text){digits, (size_t)(*text - digits)};
}

/* Numbers compare by value, so that step-9 comes before step-10. */
static int natural_order(const void *left, const void *right)
{
    const char *first = (*(td_model *const *)left)->id, *second = (*(td_model *const *)right)->id;
    for (const char *a = first, *b = second; *a || *b;) {
        if (isdigit((uint8_t)*a) && isdigit((uint8_t)*b)) {
            td_text x = take_number(&a), y = take_number(&b);
            int order = x.length == y.length ? td_text_compare(x, y) : x.length < y.length ? -1 : 1;
            if (order)
                return order;
        } else if (*a++ != *b++) {
            return (uint8_t)a[-1] - (uint8_t)b[-1];
        }
    }
    return strcmp(first, second);
}

/* ---- The run ---- */

static td_status print(checker *c, td_error *err)
{
    td_progress_clear(&c->progress);
    TD_TRY(td_print(&c->text, err));
    td_buffer_truncate(&c->text, 0);
    return TD_OK;
}

static td_status check_model(checker *c, const td_model *model, td_error *err)
{
    td_work work = {&c->engine, .cancel.caller = &c->progress, .progress = td_progress_add};
    td_context context = {&c->engine, .arena = &c->plans};
    td_checker one = {&context, &work, .text = &c->text};
    TD_TRY(c->json ? td_check_model_as_json(&one, model, err)
                   : td_check_model(&one, model, td_append_tensor_line, err));
    if (!c->json)
        td_append_model_lines(&c->text, model, &one);
    td_arena_free(&c->plans);
    td_cache_expire(c->engine.plans, UINT64_MAX);

    c->tensors_read += one.read;
    if ((one.error.code != TD_OK || one.faulty) && !c->faulty_models++)
        c->first_faulty = model->id;
    return print(c, err);
}

static td_status check_models(checker *c, td_error *err)
{
    size_t count = c->snapshot->model_count;
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        c->models[i] = c->snapshot->models[i];
        total += c->models[i]->bytes;
    }
    qsort(c->models, count, sizeof(td_model *), natural_order);
    c->progress = td_progress_begin(total);

    td_buffer_puts(&c->text, c->json ? "{\"models\":[" : "");
    for (size_t i = 0; i < count; i++) {
        if (c->json)
            td_buffer_puts(&c->text, i ? ",\n" : "\n");
        TD_TRY(check_model(c, c->models[i], err));
    }
    if (c->json) {
        td_buffer_printf(&c->text, "\n],\"faulty_models\":%zu,\"first_faulty\":", c->faulty_models);
        td_json_append(&c->text, td_json_string(c->first_faulty));
        td_buffer_puts(&c->text, "}\n");
    }
    return print(c, err);
}

/* On standard error, so that each line of the output is about one model. */
static td_status summarize(const checker *c, td_error *err)
{
    size_t count = c->snapshot->model_count;
    if (!count)
        return td_fail(err, TD_MODEL_NOT_FOUND,
                       "nothing was checked: no file there holds tensors in a format that tensord "
                       "reads");
    if (c->faulty_models)
        return td_fail(err, TD_INVALID_MODEL,
                       "found faults in %zu of %zu model%s; the first is %.800s", c->faulty_models,
                       count, td_plural(count), c->first_faulty);
    if (count > 1 && !c->json)
        td_log("all %zu models are ok, with %zu tensors", count, c->tensors_read);
    return TD_OK;
}

static td_status check(checker *c, const td_config *config, td_error *err)
{
    if (!config->dirs.length)
        return td_fail(err, TD_BAD_SETTING, "name a model or a directory: tensord check PATH...");
    TD_TRY(td_prepare_scan(&c->roots, config, err));
    TD_TRY(td_scan_roots(&c->snapshot, &(td_scan_options){.roots = &c->roots}, err));
    TD_TRY(td_engine_start(&c->engine, config, NULL, err));
    c->models = malloc((c->snapshot->model_count + 1) * sizeof(td_model *));
    TD_TRY(c->models ? check_models(c, err) : td_fail_memory(err));
    return summarize(c, err);
}

int td_check_command(const td_config *config)
{
    checker c = {.json = config->json};
    td_error err;
    td_status status = check(&c, config, &err);
    td_progress_clear(&c.progress);
    free(c.models);
    td_buffer_free(&c.text);
    td_arena_free(&c.plans);
    td_engine_stop(&c.engine);
    td_snapshot_unref(c.snapshot);
    td_roots_free(&c.roots);
    return td_exit_status(status, &err);
}
