/* The route that compares two models, tensor by tensor of the same name. */
#include "core/stats/diff.h"

#include <inttypes.h>

#include "core/json/json.h"
#include "server/routes/long_work.h"
#include "server/routes/query.h"
#include "server/routes/routes.h"

/* What two sets have under one name. */
typedef enum pairing { COMPARABLE, ONLY_HERE, ONLY_THERE, SHAPE_DIFFERS } pairing;

/* Goes through the names of two sets in order. */
typedef struct pairs {
    const td_request *request;
    const td_tensor_set *sets[2];
    size_t next[2];
} pairs;

/* Finds the next name that fits match= and has this pairing. A missing side is left unset. */
static bool next_pair(td_subject sides[2], pairs *p, pairing wanted)
{
    while (p->next[0] < p->sets[0]->count || p->next[1] < p->sets[1]->count) {
        bool has[2];
        for (size_t i = 0; i < 2; i++)
            if ((has[i] = p->next[i] < p->sets[i]->count))
                sides[i] = (td_subject){.entry = td_set_at(p->sets[i], p->next[i])};
        const td_entry *here = &sides[0].entry, *there = &sides[1].entry;
        int order = has[0] && has[1] ? td_text_compare(here->name, there->name) : has[1] - has[0];
        p->next[0] += order <= 0;
        p->next[1] += order >= 0;
        pairing found = order < 0                    ? ONLY_HERE
                        : order > 0                  ? ONLY_THERE
                        : td_same_shape(here, there) ? COMPARABLE
                                                     : SHAPE_DIFFERS;
        if (found == wanted && td_request_matches(p->request, order > 0 ? there->name : here->name))
            return true;
    }
    return false;
}

static void append_diff(td_buffer *text, const td_diff *item)
{
    td_begin_item(text, item->subjects[0].entry.name);
    if (item->error.code == TD_OK) {
        td_append_figure(text, "max_abs", item->distance.max_abs);
        td_append_figure(text, "rmse", item->distance.rmse);
        td_append_figure(text, "relative_error", item->distance.relative_error);
        td_append_figure(text, "cosine", item->distance.cosine);
        td_buffer_printf(text, ",\"nonfinite\":%" PRIu64, item->distance.nonfinite);
    } else {
        td_buffer_puts(text, ",\"max_abs\":null,\"rmse\":null,\"relative_error\":null,"
                             "\"cosine\":null,\"nonfinite\":null");
        td_append_error(text, &item->error);
    }
    td_buffer_puts(text, "}");
}

static td_status append_diffs(td_long_work *w, pairs p, td_error *err)
{
    size_t room = td_min(p.sets[0]->count + 1, TD_BATCH_TENSORS), count;
    td_diff *batch = td_arena_alloc(&w->request->plans, room * sizeof *batch);
    if (!batch)
        return td_fail_memory(err);
    do {
        td_diff item = {0};
        for (count = 0; count < room && next_pair(item.subjects, &p, COMPARABLE); count++) {
            TD_TRY(td_admit_subjects(w, item.subjects, 2, err));
            batch[count] = item;
        }
        TD_TRY(td_diff_compute(batch, count, &w->work, err));
        for (size_t i = 0; i < count; i++)
            append_diff(&w->text, &batch[i]);
    } while (count == room);
    return TD_OK;
}

static td_status append_names(td_long_work *w, pairs p, pairing wanted, const char *key,
                              td_error *err)
{
    td_subject sides[2];
    td_buffer_printf(&w->text, "\"%s\":[", key);
    for (size_t count = 0; next_pair(sides, &p, wanted); count++) {
        td_buffer_puts(&w->text, count ? "," : "");
        td_json_append(&w->text, td_json_text(sides[wanted == ONLY_THERE].entry.name));
        TD_TRY(td_request_admit_text(w->request, &w->text, err));
    }
    td_buffer_puts(&w->text, "],\n");
    return TD_OK;
}

static td_status compare(td_long_work *w, td_error *err)
{
    td_request *request = w->request;
    if (!td_request_param(request, "against").length)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "name the model to compare with, as in diff?against=ID");
    td_model *other;
    pairs p = {.request = request};
    td_form names = {.as_transformers = td_request_param(request, "names").data};
    TD_TRY(td_find_other_model(&other, request, "against", err));
    TD_TRY(td_request_set(&p.sets[0], request, true, err));
    if (td_set_in_form(&p.sets[1], &request->context, other, &names, true, err) != TD_OK)
        return td_error_context(err, "against '%.300s'", other->id);

    td_buffer_puts(&w->text, "{\"tensors\":[");
    TD_TRY(append_diffs(w, p, err));
    td_buffer_puts(&w->text, "\n],");
    TD_TRY(append_names(w, p, ONLY_HERE, "only_here", err));
    TD_TRY(append_names(w, p, ONLY_THERE, "only_there", err));
    TD_TRY(append_names(w, p, SHAPE_DIFFERS, "shape_differs", err));
    td_buffer_puts(&w->text, "\"against\":");
    td_json_append(&w->text, json_pack("{soss}", "id", td_json_string(other->id), "revision",
                                       other->revision));
    td_buffer_puts(&w->text, "}");
    return td_request_admit_text(request, &w->text, err);
}

td_status td_route_diff(td_request *request, td_error *err)
{
    return td_respond_after_work(request, compare, err);
}
