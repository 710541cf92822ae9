/* The routes that give statistics: of a selection, or of each tensor of a model. */
#include "core/stats/stats.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "core/json/json.h"
#include "core/quant/decoded.h"
#include "server/routes/entries.h"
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
                         td_tensor_elements(item->subject.tensor));
        td_append_error(text, &item->error);
    }
    char digits[2 * TD_HASH_BYTES + 1];
    td_hex_encode(digits, item->sha256, TD_HASH_BYTES);
    td_buffer_puts(text, ",\"sha256\":");
    td_json_append(text, td_json_string(item->has_sha256 ? digits : NULL));
    td_buffer_puts(text, "}");
}

static td_status take_selection(td_stats *item, const td_request *request, const td_work *work,
                                td_error *err)
{
    td_query query;
    TD_TRY(td_read_ask(&query, request, item->subject.tensor, err));
    item->subject.selector = query.selector;
    /* What cannot be decoded is refused before anything is hashed. */
    TD_TRY(td_outline_of(&item->outline, work, &item->subject, false, err));
    TD_TRY(td_stats_compute(item, 1, work, err));
    return item->error.code == TD_OK ? TD_OK : (*err = item->error).code;
}

static td_status answer_tensor(td_buffer *text, const td_request *request, const td_work *work,
                               td_error *err)
{
    td_stats item = {.subject.model = request->model};
    TD_TRY(td_find_decoded(&item.subject.tensor, request->model, request->name, err));
    if (take_selection(&item, request, work, err) != TD_OK)
        return td_error_context(err, "tensor '%.*s'", TD_SHOW(request->name));
    td_buffer_puts(text, "{");
    append_stats(text, &item);
    return TD_OK;
}

td_status td_route_tensor_stats(td_request *request, td_error *err)
{
    return td_respond_after_work(request, answer_tensor, err);
}

static td_status list_stats(td_buffer *text, td_stats *batch, const td_request *request,
                            const td_work *work, td_error *err)
{
    td_model *model = request->model;
    const td_tensor *tensors;
    size_t tensor_count;
    TD_TRY(td_decoded_tensors(&tensors, &tensor_count, model, err));
    td_buffer_puts(text, "{\"tensors\":[");
    for (size_t next = 0; next < tensor_count;) {
        size_t count = 0;
        for (; next < tensor_count && count < TD_BATCH_TENSORS; next++)
            if (td_request_matches(request, &tensors[next]))
                batch[count++] = (td_stats){.subject = {.model = model, .tensor = &tensors[next]}};
        TD_TRY(td_stats_compute(batch, count, work, err));
        for (const td_stats *item = batch; item < batch + count; item++) {
            td_begin_entry(text, item->subject.tensor);
            td_buffer_puts(text, ",");
            append_stats(text, item);
        }
    }
    td_buffer_puts(text, "\n]}");
    return TD_OK;
}

static td_status answer_model(td_buffer *text, const td_request *request, const td_work *work,
                              td_error *err)
{
    td_stats *batch = malloc(TD_BATCH_TENSORS * sizeof *batch);
    td_status status = batch ? list_stats(text, batch, request, work, err) : td_fail_memory(err);
    free(batch);
    return status;
}

td_status td_route_model_stats(td_request *request, td_error *err)
{
    return td_respond_after_work(request, answer_model, err);
}
