/* The routes that give statistics: of a selection, or of each tensor of a model. */
#include "core/stats/stats.h"

#include <inttypes.h>
#include <math.h>

#include "core/json/json.h"
#include "server/routes/long_work.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

static void append_histogram(td_buffer *text, const td_figures *figures)
{
    td_buffer_puts(text, ",\"histogram\":{\"edges\":[");
    if (figures->finite) {
        double edges[TD_BINS + 1];
        td_histogram_edges(edges, &figures->summary);
        for (size_t i = 0; i <= TD_BINS; i++) {
            td_buffer_puts(text, i ? "," : "");
            td_json_append_float(text, edges[i]);
        }
    }
    td_buffer_puts(text, "],\"counts\":");
    td_append_shape(text, figures->counts, figures->finite ? TD_BINS : 0);
    td_buffer_puts(text, "}");
}

static void append_figures(td_buffer *text, const td_stats *item)
{
    const td_figures *figures = &item->figures;
    const td_summary *summary = &figures->summary;
    td_buffer_printf(text,
                     "\"count\":%" PRIu64 ",\"nan\":%" PRIu64 ",\"inf\":%" PRIu64
                     ",\"zeros\":%" PRIu64 ",\"first_nonfinite\":",
                     item->outline.elements, summary->nan, summary->inf, summary->zeros);
    td_summary_append_index(text, summary, &item->outline);
    td_append_figure(text, "min", figures->finite ? summary->min : NAN);
    td_append_figure(text, "max", figures->finite ? summary->max : NAN);
    td_append_figure(text, "mean", figures->finite ? figures->mean : NAN);
    td_append_figure(text, "std", figures->finite ? figures->std : NAN);
    append_histogram(text, figures);
}

/* Appends the members and closes the object. */
static void append_stats(td_buffer *text, const td_stats *item)
{
    if (item->error.code == TD_OK) {
        append_figures(text, item);
    } else {
        td_buffer_printf(text,
                         "\"count\":%" PRIu64 ",\"nan\":null,\"inf\":null,\"zeros\":null,"
                         "\"first_nonfinite\":null,\"min\":null,\"max\":null,\"mean\":null,"
                         "\"std\":null,\"histogram\":null",
                         td_entry_elements(&item->subject.entry));
        td_append_error(text, &item->error);
    }
    char digits[2 * TD_HASH_BYTES + 1];
    td_hex_encode(digits, item->sha256, TD_HASH_BYTES);
    td_buffer_puts(text, ",\"sha256\":");
    td_json_append(text, td_json_string(item->has_sha256 ? digits : NULL));
    td_buffer_puts(text, "}");
}

static td_status compute_selection(td_stats *item, td_long_work *w, td_error *err)
{
    TD_TRY(td_read_selection(&item->subject.selection, w->request, &w->request->params, err));
    /* What cannot be decoded is refused before anything is hashed. */
    TD_TRY(td_outline_of(&item->outline, &w->work, &item->subject, false, err));
    TD_TRY(td_admit_subjects(w, &item->subject, 1, err));
    TD_TRY(td_stats_compute(item, 1, &w->work, err));
    return item->error.code == TD_OK ? TD_OK : (*err = item->error).code;
}

static td_status run_on_tensor(td_long_work *w, td_error *err)
{
    td_stats item = {0};
    TD_TRY(td_find_entry(&item.subject.entry, w->request, w->request->name, true, err));
    if (compute_selection(&item, w, err) != TD_OK)
        return td_error_context(err, "tensor '%.*s'", TD_SHOW(w->request->name));
    td_buffer_puts(&w->text, "{");
    append_stats(&w->text, &item);
    return TD_OK;
}

td_status td_route_tensor_stats(td_request *request, td_error *err)
{
    return td_respond_after_work(request, run_on_tensor, err);
}

static td_status run_on_model(td_long_work *w, td_error *err)
{
    const td_tensor_set *set;
    TD_TRY(td_request_set(&set, w->request, true, err));
    size_t room = td_min(set->count, TD_BATCH_TENSORS);
    td_stats *batch = td_arena_alloc(&w->request->plans, room * sizeof *batch);
    if (!batch)
        return td_fail_memory(err);
    td_buffer_puts(&w->text, "{\"tensors\":[");
    for (size_t next = 0; next < set->count;) {
        size_t count = 0;
        for (; next < set->count && count < room; next++) {
            td_entry entry = td_set_at(set, next);
            if (!td_request_matches(w->request, entry.name))
                continue;
            batch[count] = (td_stats){.subject.entry = entry};
            TD_TRY(td_admit_subjects(w, &batch[count++].subject, 1, err));
        }
        TD_TRY(td_stats_compute(batch, count, &w->work, err));
        for (const td_stats *item = batch; item < batch + count; item++) {
            td_begin_item(&w->text, item->subject.entry.name);
            td_buffer_puts(&w->text, ",");
            append_stats(&w->text, item);
        }
    }
    td_buffer_puts(&w->text, "\n]}");
    return td_request_admit_text(w->request, &w->text, err);
}

td_status td_route_model_stats(td_request *request, td_error *err)
{
    return td_respond_after_work(request, run_on_model, err);
}
