/* tensord convert: one scan, one export, and its view written to a file. */
#include "core/base/util.h"
#include "core/export/export.h"
#include "core/form/form.h"
#include "server/commands/commands.h"
#include "server/commands/new_file.h"
#include "server/commands/permissions.h"
#include "server/commands/progress.h"

typedef struct converter {
    const td_config *config;
    const char *source, *target;
    td_export export;
    td_form form;
    td_model *models[1 + TD_MAX_LORAS]; /* the source, and then the adapters */
    td_engine engine;
    const td_view *view;
    td_reader reader;
    td_arena arena;
} converter;

static td_text text_or_absent(const char *string)
{
    return string ? td_text_of(string) : (td_text){NULL, 0};
}

static td_status read_arguments(converter *c, td_error *err)
{
    const td_config *config = c->config;
    if (TD_ITEM_COUNT(&config->dirs, const char *) != 2)
        return td_fail(err, TD_BAD_SETTING,
                       "name a model and a file to write: tensord convert MODEL OUT.safetensors");
    c->source = TD_ITEMS(&config->dirs, const char *)[0];
    c->target = TD_ITEMS(&config->dirs, const char *)[1];

    const char *dot = strrchr(td_base_name(c->target), '.');
    td_export_params params = {.format = td_text_of(dot ? dot + 1 : ""),
                               .dtype = text_or_absent(config->dtype),
                               .match = text_or_absent(config->match),
                               .shard = text_or_absent(config->shard),
                               .plan = text_or_absent(config->plan),
                               .splits = TD_ITEMS(&config->splits, const char *),
                               .split_count = TD_ITEM_COUNT(&config->splits, const char *),
                               .compute_dtype = TD_F32};
    if (td_container_find(&c->export.container, params.format, err) != TD_OK)
        return td_fail(err, TD_BAD_SETTING,
                       "the extension of '%s' picks the format; end it in .safetensors or .bpk",
                       c->target);
    td_form_params form = {text_or_absent(config->strip_prefix), text_or_absent(config->names),
                           TD_ITEM_COUNT(&config->loras, const char *),
                           TD_ITEMS(&config->lora_scales, const char *),
                           TD_ITEM_COUNT(&config->lora_scales, const char *)};
    if (td_form_parse(&c->form, &form, err) != TD_OK)
        return TD_BAD_SETTING;
    return td_export_parse(&c->export, &params, &c->arena, err) == TD_OK ? TD_OK : TD_BAD_SETTING;
}

static td_status check_target(const converter *c, const td_model *model, td_error *err)
{
    struct stat info;
    bool exists = stat(c->target, &info) == 0;
    for (size_t i = 0; exists && i < model->member_count; i++) {
        const td_file *input = &model->members[i].file;
        if (input->stamp.device == info.st_dev && input->stamp.inode == info.st_ino)
            return td_fail(
                err, TD_IO_ERROR,
                "%s is the input's own %s, which is never overwritten; name another file",
                c->target, input->name);
    }
    if (exists && !S_ISREG(info.st_mode))
        return td_fail(err, TD_IO_ERROR, "%s is not a regular file; name another", c->target);
    if (!c->config->force && lstat(c->target, &info) == 0)
        return td_fail(err, TD_IO_ERROR, "%s exists; add --force to overwrite it", c->target);
    return TD_OK;
}

static td_status plan(converter *c, td_model *model, td_error *err)
{
    TD_TRY(td_engine_start(&c->engine, c->config, NULL, err));
    td_context context = {&c->engine, .arena = &c->arena};
    const td_tensor_set *set;
    const td_export_plan *planned;
    TD_TRY(td_set_in_form(&set, &context, model, &c->form, td_export_dequantizes(&c->export), err));
    TD_TRY(td_export_get(&planned, &context, set, &c->export, err));
    c->view = planned->view;
    c->reader = td_reader_for(&context);
    return TD_OK;
}

/* Two jobs run at once: one chunk is produced while the one before it is written. */
enum { PRODUCE, WRITE, JOBS };

typedef struct relay {
    const td_view *view;
    td_reader *reader;
    td_new_file file;
    uint64_t at; /* of the chunk to produce */
    struct chunk {
        uint8_t *bytes;
        size_t length;
    } chunks[JOBS];
    td_status results[JOBS];
    td_error errors[JOBS];
} relay;

static void run_relay_job(void *context, size_t job)
{
    relay *r = context;
    const struct chunk *chunk = &r->chunks[job];
    td_error *err = &r->errors[job];
    r->results[job] =
        job == PRODUCE ? td_view_read(chunk->bytes, r->view, r->reader, r->at, chunk->length, err)
                       : td_new_file_write(&r->file, chunk->bytes, chunk->length, err);
}

static td_status copy_view(relay *r, td_pool *pool, td_progress *progress, td_error *err)
{
    uint64_t length = r->view->length;
    do {
        r->chunks[PRODUCE].length = td_min(length - r->at, td_view_chunk_bytes(r->view, r->reader));
        td_pool_run(pool, run_relay_job, r, JOBS);
        for (size_t job = 0; job < JOBS; job++)
            if (r->results[job] != TD_OK)
                return (*err = r->errors[job]).code;
        td_progress_update(progress, r->at);

        struct chunk produced = r->chunks[PRODUCE];
        r->chunks[PRODUCE] = r->chunks[WRITE];
        r->chunks[WRITE] = produced;
        r->at += produced.length;
    } while (r->chunks[WRITE].length);
    return TD_OK;
}

static td_status write_target(converter *c, td_error *err)
{
    size_t chunk_bytes = td_view_chunk_bytes(c->view, &c->reader);
    relay r = {.view = c->view, .reader = &c->reader};
    for (size_t job = 0; job < JOBS; job++)
        r.chunks[job].bytes = td_arena_alloc(&c->arena, chunk_bytes);
    TD_TRY(td_arena_check(&c->arena, err));
    TD_TRY(td_new_file_open(&r.file, c->target, c->view->length, err));
    td_limit_readers(r.file.fd, c->target, c->models, 1 + c->form.lora_count);

    td_progress progress = td_progress_begin(c->view->length);
    td_status status = copy_view(&r, c->engine.pool, &progress, err);
    td_progress_clear(&progress);
    if (status == TD_OK)
        status = td_new_file_commit(&r.file, c->config->force, err);
    td_new_file_discard(&r.file);
    return status;
}

static td_status convert(converter *c, td_error *err)
{
    TD_TRY(read_arguments(c, err));
    TD_TRY(td_load_plugins(c->config, err));
    for (size_t i = 0; i <= c->form.lora_count; i++) {
        const char *path = i ? TD_ITEMS(&c->config->loras, const char *)[i - 1] : c->source;
        TD_TRY(td_open_model(&c->models[i], c->config, path, err));
        const td_model *opened = c->models[i];
        td_log_warnings(opened);
        TD_TRY(check_target(c, opened, err));
        if (opened->code != TD_OK)
            return td_fail(err, opened->code, "model '%.300s': %s", opened->id, opened->message);
        if (i)
            c->form.loras[i - 1].model = opened;
    }
    td_model *model = c->models[0];
    if (plan(c, model, err) != TD_OK)
        return td_error_context(err, "model '%.300s'", model->id);
    return write_target(c, err);
}

int td_convert_command(const td_config *config)
{
    converter c = {.config = config};
    td_error err;
    td_status status = convert(&c, &err);
    td_reader_close(&c.reader);
    td_arena_free(&c.arena);
    td_engine_stop(&c.engine);
    for (size_t i = 0; i < TD_COUNT(c.models); i++)
        td_model_unref(c.models[i]);
    return td_exit_status(status, &err);
}
