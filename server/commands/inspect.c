/* tensord inspect: one scan, printed. */
#include "core/base/log.h"
#include "core/base/util.h"
#include "core/catalog/scan.h"
#include "server/commands/commands.h"
#include "server/routes/describe.h"

enum { MAX_ID_COLUMN = 72, MAX_DTYPES_COLUMN = 24 };

static void append_quantity(td_buffer *line, uint64_t value, double base, const char *const *units)
{
    double scaled = (double)value;
    size_t unit = 0;
    for (; scaled >= 999.95 && units[unit + 1]; unit++)
        scaled /= base;
    td_buffer_printf(line, "  %5.*f%s", unit ? 1 : 0, scaled, units[unit]);
}

/* Of the columns whose text varies. */
typedef struct widths {
    size_t id, kind, dtypes;
} widths;

static void pad(td_buffer *out, size_t start, size_t width)
{
    td_buffer_printf(out, "%*s  ", (int)(width - td_min(out->length - start, width)), "");
}

static void append_dtypes(td_buffer *out, const td_model *model)
{
    for (size_t i = 0; i < model->dtype_count; i++)
        td_buffer_printf(out, "%s%s", i ? " " : "", model->dtypes[i].name);
}

static void append_contents(td_buffer *out, const td_model *model, widths width)
{
    static const char *const counts[] = {" ", "K", "M", "B", "T", NULL};
    static const char *const sizes[] = {" B  ", " KiB", " MiB", " GiB", " TiB", NULL};
    td_buffer_printf(out, "%-*s  %5zu tensor%-1s", (int)width.kind, model->kind.name,
                     model->tensor_count, td_plural(model->tensor_count));
    append_quantity(out, model->parameters, 1000, counts);
    td_buffer_printf(out, " parameter%-1s", td_plural(model->parameters));
    append_quantity(out, model->bytes, 1024, sizes);
    td_buffer_puts(out, "  ");
    size_t start = out->length;
    append_dtypes(out, model);
    pad(out, start, width.dtypes);
    td_append_printable(out, td_text_of(model->kind.why));
}

static void append_model(td_buffer *out, const td_model *model, widths width)
{
    size_t start = out->length;
    td_append_printable(out, td_text_of(model->id));
    pad(out, start, width.id);
    td_buffer_printf(out, "%-11s  ", model->format ? model->format : "-");
    if (model->code == TD_OK) {
        append_contents(out, model, width);
    } else {
        td_buffer_puts(out, "error: ");
        td_append_printable(out, td_text_of(model->message));
    }
    td_buffer_puts(out, "\n");
}

static td_buffer describe_as_lines(const td_snapshot *snapshot)
{
    td_buffer text = {0};
    widths width = {0};
    for (size_t i = 0; i < snapshot->model_count; i++) {
        const td_model *model = snapshot->models[i];
        width.id = td_min(td_max(width.id, strlen(model->id)), MAX_ID_COLUMN);
        width.kind = td_max(width.kind, model->code == TD_OK ? strlen(model->kind.name) : 0);
        append_dtypes(&text, model);
        width.dtypes = td_min(td_max(width.dtypes, text.length), MAX_DTYPES_COLUMN);
        td_buffer_truncate(&text, 0);
    }
    for (size_t i = 0; i < snapshot->model_count; i++)
        append_model(&text, snapshot->models[i], width);
    return text;
}

static td_buffer describe_as_json(const td_snapshot *snapshot)
{
    td_listing listing = {0};
    td_describe_catalog(&listing, snapshot, NULL, NULL, NULL);
    td_buffer_puts(&listing.text, "\n");
    return listing.text;
}

static td_status print(const td_snapshot *snapshot, bool json, td_error *err)
{
    td_buffer text = json ? describe_as_json(snapshot) : describe_as_lines(snapshot);
    td_status status = td_print(&text, err);
    td_buffer_free(&text);
    for (size_t i = 0; i < snapshot->model_count; i++)
        td_log_warnings(snapshot->models[i]);
    return status;
}

static td_status inspect(td_roots *roots, td_snapshot **snapshot, const td_config *config,
                         td_error *err)
{
    if (!config->dirs.length)
        return td_fail(err, TD_BAD_SETTING, "name a model or a directory: tensord inspect PATH...");
    TD_TRY(td_prepare_scan(roots, config, err));
    td_scan_options options = {.roots = roots, .portable_revisions = config->portable_etags};
    TD_TRY(td_scan_roots(snapshot, &options, err));
    TD_TRY(print(*snapshot, config->json, err));

    if ((*snapshot)->broken_count)
        return td_fail(err, TD_INVALID_MODEL, "%zu of %zu model%s cannot be read",
                       (*snapshot)->broken_count, (*snapshot)->model_count,
                       td_plural((*snapshot)->model_count));
    if (!(*snapshot)->model_count)
        td_log("found no file that holds tensors in a format that tensord reads");
    return TD_OK;
}

int td_inspect(const td_config *config)
{
    td_roots roots = {0};
    td_snapshot *snapshot = NULL;
    td_error err;
    td_status status = inspect(&roots, &snapshot, config, &err);
    td_snapshot_unref(snapshot);
    td_roots_free(&roots);
    return td_exit_status(status, &err);
}
