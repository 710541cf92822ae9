#include "core/stats/pass.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/quant/decoded.h"

enum {
    CHUNK_BYTES = 256 * 1024, /* stays in the L2 cache, beside the bytes that it is decoded from */
    SHORTEST_SPAN = 512 * TD_TILE_VALUES,
    MAX_SPANS = 256,
};

typedef struct reader {
    td_view *view;
    const td_output *output;
    td_scratch chunk;
} reader;

/* Whether a decoded weight's codes have another shape, in which its selections mean nothing. */
static bool is_repacked(const td_tensor *tensor)
{
    return !td_same_shape(tensor, td_stored_tensor(tensor));
}

static td_status select_all_codes(td_query *ask, td_view *view, const td_tensor *weight,
                                  td_error *err)
{
    const td_output *values;
    td_query as_values = {.selector = ask->selector, .dtype = TD_F64, .device = TD_DEVICE_CPU};
    if (ask->selector.slice.data || ask->selector.rows.data || ask->selector.shard.data) {
        TD_TRY(td_view_plan(&values, view, weight, &as_values, err));
        if (values->selection.elements != td_tensor_elements(weight) ||
            !td_walk_is_run(&values->selection.walk))
            return td_fail(err, TD_DTYPE_REQUIRED, "a part of a packed weight has no stored bytes");
    }
    ask->selector = (td_selector){0};
    return TD_OK;
}

/* The reader must be closed either way. */
static td_status open_reader(reader *r, const td_work *work, const td_subject *subject, bool stored,
                             td_error *err)
{
    td_query ask = {.selector = subject->selector,
                    .dtype = stored ? TD_DTYPE_UNKNOWN : TD_F64,
                    .device = TD_DEVICE_CPU};
    TD_TRY(td_view_new(&r->view, subject->model, work->engine, err));
    if (stored && is_repacked(subject->tensor))
        TD_TRY(select_all_codes(&ask, r->view, subject->tensor, err));
    TD_TRY(td_view_plan(&r->output, r->view, subject->tensor, &ask, err));
    return td_view_add_output(r->view, r->output, err);
}

static void close_reader(reader *r)
{
    td_view_free(r->view);
    free(r->chunk.data);
}

static td_status read_chunk(reader *r, uint64_t at, size_t length, td_error *err)
{
    TD_TRY(td_scratch_reserve(&r->chunk, length, err));
    return td_view_read(r->view, r->chunk.data, at, length, err);
}

static td_status fill_outline(td_outline *outline, const td_model *model, const td_output *output,
                              bool stored, td_error *err)
{
    const td_selection *selection = &output->selection;
    *outline = (td_outline){.elements = selection->elements,
                            .ndim = selection->ndim,
                            .is_real = td_dtype_is_real(output->source)};
    memcpy(outline->shape, selection->shape, selection->ndim * sizeof *selection->shape);

    /* The fingerprint covers the revision, and what a portable revision leaves out. */
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, model->fingerprint, TD_TAG_DIGITS);
    td_hash_field(&hash, model->id, strlen(model->id));
    td_hash_u64(&hash, stored);
    td_output_hash(&hash, output);
    return td_hash_end(outline->key.digest, &hash, err);
}

td_status td_outline_of(td_outline *outline, const td_work *work, const td_subject *subject,
                        bool stored, td_error *err)
{
    reader r = {0};
    td_status status = open_reader(&r, work, subject, stored, err);
    if (status == TD_OK)
        status = fill_outline(outline, subject->model, r.output, stored, err);
    close_reader(&r);
    if (status == TD_UNSUPPORTED_DTYPE)
        return td_fail(err, status,
                       "tensord cannot decode %s to real numbers; fetch its stored bytes instead",
                       td_tensor_dtype_name(subject->tensor));
    return status;
}

/* ---- Values ---- */

typedef struct spans {
    const td_work *work;
    const td_pass *pass;
    uint64_t length;
    uint8_t *results;
} spans;

static td_status reduce_span(void *result, reader *readers, const spans *s, uint64_t first,
                             td_error *err)
{
    const td_pass *pass = s->pass;
    const td_tensor *tensor = pass->subjects[0].tensor;
    double stored_per_value =
        (double)td_stored_tensor(tensor)->bytes / (double)td_tensor_elements(tensor);
    td_values tile = {.reducers = &td_pool_kernels(s->work->engine->pool)->reduce};
    uint64_t end = td_min(first + s->length, pass->elements);
    for (size_t i = 0; i < pass->subject_count; i++) {
        TD_TRY(open_reader(&readers[i], s->work, &pass->subjects[i], false, err));
        /* Or the view would read ahead into the next span. */
        TD_TRY(
            td_view_splice(readers[i].view, &(td_piece){.length = end * sizeof(double)}, 1, err));
    }
    while (first < end) {
        size_t count = td_min(CHUNK_BYTES / sizeof(double), end - first);
        for (size_t i = 0; i < pass->subject_count; i++)
            TD_TRY(read_chunk(&readers[i], first * sizeof(double), count * sizeof(double), err));
        for (size_t at = 0; at < count; at += TD_TILE_VALUES) {
            for (size_t i = 0; i < pass->subject_count; i++)
                tile.of[i] = (double *)(void *)readers[i].chunk.data + at;
            tile.first = first + at;
            tile.count = td_min(TD_TILE_VALUES, count - at);
            pass->add_tile(result, &tile, pass->context);
        }
        first += count;
        TD_TRY(s->work->heed(s->work->context, (uint64_t)((double)count * stored_per_value), err));
    }
    return TD_OK;
}

/* Each result has cache lines of its own, since its task writes to it all the time. */
static size_t result_stride(const td_pass *pass)
{
    return td_ceil_div(pass->result_size, 64) * 64;
}

static td_status run_span(void *context, size_t index, td_error *err)
{
    const spans *s = context;
    reader readers[2] = {0};
    td_status status = reduce_span(s->results + index * result_stride(s->pass), readers, s,
                                   index * s->length, err);
    close_reader(&readers[0]);
    close_reader(&readers[1]);
    return status;
}

td_status td_pass_run(void *result, const td_work *work, const td_pass *pass, td_error *err)
{
    uint64_t tiles = td_ceil_div(pass->elements, TD_TILE_VALUES);
    spans s = {.work = work,
               .pass = pass,
               .length = td_max(SHORTEST_SPAN, td_ceil_div(tiles, MAX_SPANS) * TD_TILE_VALUES)};
    bool sequential = false;
    for (size_t i = 0; i < pass->subject_count; i++) {
        const td_tensor *tensor = pass->subjects[i].tensor;
        /* Each span would decode all that comes before it in a streamed tensor, and pass over the
         * whole of a transposed one. */
        sequential |= td_stored_tensor(tensor)->flags & TD_TENSOR_STAGED ||
                      (tensor->extra && tensor->extra->strides);
    }
    if (sequential)
        s.length = td_max(pass->elements, 1);

    size_t count = td_ceil_div(pass->elements, s.length), stride = result_stride(pass);
    td_scratch results = {0};
    TD_TRY(td_scratch_reserve(&results, count * stride, err));
    s.results = results.data;
    for (size_t i = 0; i < count; i++)
        memcpy(s.results + i * stride, result, pass->result_size);
    td_status status = td_run_tasks(work, run_span, &s, count, err);
    for (size_t i = 0; i < count && status == TD_OK; i++)
        pass->add_span(result, s.results + i * stride);
    free(results.data);
    return status;
}

double td_safe_scale(double largest)
{
    enum { SAFE_EXPONENT = 200, MAX_EXPONENT = 1000 };
    int exponent = largest == 0 ? 0 : ilogb(largest);
    if (abs(exponent) <= SAFE_EXPONENT)
        return 1;
    if (abs(exponent) > MAX_EXPONENT)
        exponent = exponent < 0 ? -MAX_EXPONENT : MAX_EXPONENT;
    return ldexp(1, -exponent);
}

/* ---- Stored bytes ---- */

static td_status read_bytes(td_hash *hash, reader *r, const td_work *work, uint64_t at,
                            uint64_t end, td_error *err)
{
    for (size_t length; at < end; at += length) {
        length = td_min(CHUNK_BYTES, end - at);
        TD_TRY(read_chunk(r, at, length, err));
        if (hash)
            td_hash_bytes(hash, r->chunk.data, length);
        TD_TRY(work->heed(work->context, length, err));
    }
    return TD_OK;
}

td_status td_pass_stored(td_hash *hash, const td_work *work, const td_subject *subject,
                         td_error *err)
{
    reader r = {0};
    td_status status = open_reader(&r, work, subject, true, err);
    if (status == TD_OK)
        status = read_bytes(hash, &r, work, 0, r.output->bytes, err);
    close_reader(&r);
    return status;
}

td_status td_pass_unknown(const td_work *work, const td_subject *subject, td_error *err)
{
    const td_tensor *tensor = subject->tensor;
    const td_file *file = td_model_file_of(subject->model, tensor);
    uint64_t length = td_max(tensor->bytes, tensor->extra ? tensor->extra->file_bytes : 0);
    reader r = {0};
    td_status status = td_view_new(&r.view, subject->model, work->engine, err);
    if (status == TD_OK)
        status = td_view_add_file(r.view, file, err);
    if (status == TD_OK)
        status = read_bytes(NULL, &r, work, tensor->offset,
                            td_min(tensor->offset + length, file->stamp.size), err);
    close_reader(&r);
    return status;
}
