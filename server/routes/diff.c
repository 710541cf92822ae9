/* The route that compares two models, tensor by tensor of the same name. */
#include "core/stats/diff.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/json/json.h"
#include "core/quant/decoded.h"
#include "server/routes/entries.h"
#include "server/routes/long_work.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

typedef struct comparison {
    td_model *models[2];
    json_t *only[2], *shape_differs;
    td_diff batch[TD_BATCH_TENSORS];
    size_t count;
} comparison;

static void append_diff(td_buffer *text, const td_diff *item)
{
    td_begin_entry(text, item->subjects[0].tensor);
    if (item->error.code == TD_OK) {
        td_append_figure(text, "max_abs", item->distance.max_abs);
        td_append_figure(text, "rmse", item->distance.rmse);
        td_append_figure(text, "cosine", item->distance.cosine);
        td_buffer_printf(text, ",\"nonfinite\":%" PRIu64, item->distance.nonfinite);
    } else {
        td_buffer_puts(text, ",\"max_abs\":null,\"rmse\":null,\"cosine\":null,\"nonfinite\":null");
        td_append_error(text, &item->error);
    }
    td_buffer_puts(text, "}");
}

static td_status flush(td_buffer *text, comparison *c, const td_work *work, td_error *err)
{
    TD_TRY(td_diff_compute(c->batch, c->count, work, err));
    for (size_t i = 0; i < c->count; i++)
        append_diff(text, &c->batch[i]);
    c->count = 0;
    return TD_OK;
}

static void note(json_t **names, const td_tensor *tensor)
{
    *names = td_json_push(*names, td_json_text(td_tensor_name(tensor)));
}

/* Either tensor may be NULL. */
static void add_pair(comparison *c, const td_tensor *here, const td_tensor *there)
{
    if (!here || !there)
        note(&c->only[!here], here ? here : there);
    else if (!td_same_shape(here, there))
        note(&c->shape_differs, here);
    else
        c->batch[c->count++] = (td_diff){.subjects = {{.model = c->models[0], .tensor = here},
                                                      {.model = c->models[1], .tensor = there}}};
}

static td_status compare(td_buffer *text, comparison *c, const td_request *request,
                         const td_work *work, td_error *err)
{
    if (!td_request_param(request, "against").length)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "name the model to compare with, as in diff?against=ID");
    TD_TRY(td_find_other_model(&c->models[1], request, "against", err));
    const td_model *other = c->models[1];
    const td_tensor *a, *b;
    size_t a_count, b_count;
    TD_TRY(td_decoded_tensors(&a, &a_count, c->models[0], err));
    TD_TRY(td_decoded_tensors(&b, &b_count, c->models[1], err));
    td_buffer_puts(text, "{\"tensors\":[");
    for (size_t i = 0, j = 0; i < a_count || j < b_count;) {
        int order = i == a_count ? 1 : j == b_count ? -1 : td_tensor_order(&a[i], &b[j]);
        const td_tensor *here = order <= 0 ? &a[i++] : NULL;
        const td_tensor *there = order >= 0 ? &b[j++] : NULL;
        if (td_request_matches(request, here ? here : there))
            add_pair(c, here, there);
        if (c->count == TD_BATCH_TENSORS)
            TD_TRY(flush(text, c, work, err));
    }
    TD_TRY(flush(text, c, work, err));

    td_buffer_puts(text, "\n],\"only_here\":");
    td_json_append(text, json_incref(c->only[0]));
    td_buffer_puts(text, ",\n\"only_there\":");
    td_json_append(text, json_incref(c->only[1]));
    td_buffer_puts(text, ",\n\"shape_differs\":");
    td_json_append(text, json_incref(c->shape_differs));
    td_buffer_puts(text, ",\n\"against\":");
    td_json_append(
        text, json_pack("{soss}", "id", td_json_string(other->id), "revision", other->revision));
    td_buffer_puts(text, "}");
    return TD_OK;
}

static td_status answer_diff(td_buffer *text, const td_request *request, const td_work *work,
                             td_error *err)
{
    comparison *c = malloc(sizeof *c);
    if (!c)
        return td_fail_memory(err);
    c->models[0] = request->model;
    c->only[0] = json_array();
    c->only[1] = json_array();
    c->shape_differs = json_array();
    c->count = 0;
    td_status status = compare(text, c, request, work, err);
    json_decref(c->only[0]);
    json_decref(c->only[1]);
    json_decref(c->shape_differs);
    free(c);
    return status;
}

td_status td_route_diff(td_request *request, td_error *err)
{
    return td_respond_after_work(request, answer_diff, err);
}
