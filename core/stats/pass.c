#include "core/stats/pass.h"

#include <math.h>
#include <stdlib.h>

#include "core/base/util.h"

enum {
    CHUNK_BYTES = 256 * 1024, /* stays in the L2 cache, beside the bytes that it is decoded from */
    MIN_SPAN_VALUES = 512 * TD_TILE_VALUES,
    MAX_SPANS = 256,
};

/* ---- Tasks ---- */

typedef struct tasks {
    td_task_fn *task;
    void *context;
    atomic_bool failed;
    td_error *err; /* written by the first to fail */
} tasks;

static void run_task(void *context, size_t index)
{
    tasks *t = context;
    td_error err;
    if (!t->failed && t->task(t->context, index, &err) != TD_OK &&
        !atomic_exchange(&t->failed, true))
        *t->err = err;
}

td_status td_run_tasks(const td_work *work, td_task_fn *task, void *context, size_t count,
                       td_error *err)
{
    tasks t = {.task = task, .context = context, .err = err};
    td_pool_run(work->engine->pool, run_task, &t, count);
    return t.failed ? err->code : TD_OK;
}

/* ---- Planning ---- */

static td_status plan_values(td_output *output, td_arena *arena, const td_work *work,
                             const td_subject *subject, td_error *err)
{
    td_query query = {subject->selection, .dtype = TD_F64};
    return td_output_plan(output, &(td_context){work->engine, .arena = arena}, &subject->entry,
                          &query, err);
}

/* A packed weight's codes have another shape, in which a selection of the weight means nothing. */
static td_status check_is_whole(td_arena *arena, const td_subject *subject, td_error *err)
{
    td_region region;
    TD_TRY(td_select(&region, subject->entry.values, &subject->selection, arena, err));
    if (td_shape_elements(region.shape, region.ndim) != td_entry_elements(&subject->entry) ||
        !td_walk_is_run(&region.walk))
        return td_fail(err, TD_DTYPE_REQUIRED, "a part of a packed weight has no stored bytes");
    return TD_OK;
}

static td_status plan_stored(td_output *output, td_arena *arena, const td_work *work,
                             const td_subject *subject, td_error *err)
{
    const td_entry *entry = &subject->entry;
    td_entry stored = entry->is_derived ? *entry : td_entry_of(entry->model, entry->stored);
    td_query query = {0};
    if (td_same_shape(&stored, entry))
        query.selection = subject->selection;
    else
        TD_TRY(check_is_whole(arena, subject, err));
    return td_output_plan(output, &(td_context){work->engine, .arena = arena}, &stored, &query,
                          err);
}

static td_status fill_outline(td_outline *outline, const td_model *model, const td_output *output,
                              bool stored, td_error *err)
{
    const td_array *array = output->array;
    *outline = (td_outline){.elements = td_array_elements(array),
                            .ndim = array->ndim,
                            .is_real = td_dtype_is_real(output->source)};
    for (size_t axis = 0; axis < array->ndim; axis++)
        outline->shape[axis] = array->shape[axis];

    /* The fingerprint covers what a portable revision leaves out. */
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, model->fingerprint, TD_TAG_DIGITS);
    td_hash_u64(&hash, stored);
    td_array_hash(&hash, array);
    return td_hash_end(outline->key.digest, &hash, err);
}

td_status td_outline_of(td_outline *outline, const td_work *work, const td_subject *subject,
                        bool stored, td_error *err)
{
    td_arena arena = {0};
    td_output output;
    td_status status = (stored ? plan_stored : plan_values)(&output, &arena, work, subject, err);
    if (status == TD_OK)
        status = fill_outline(outline, subject->entry.model, &output, stored, err);
    td_arena_free(&arena);
    if (status == TD_UNSUPPORTED_DTYPE)
        return td_fail(err, status,
                       "tensord cannot decode %s to real numbers; fetch its stored bytes instead",
                       td_tensor_dtype_name(subject->entry.stored));
    return status;
}

uint64_t td_pass_memory(const td_work *work, const td_subject *subject)
{
    /* Checking a weight may read from its file, which is left to the workers. */
    td_subject unchecked = *subject;
    unchecked.entry.weight = NULL;
    td_arena arena = {0};
    td_output output;
    td_error unused;
    td_cost cost = {0};
    if (plan_values(&output, &arena, work, &unchecked, &unused) == TD_OK)
        cost = td_array_cost(output.array);
    td_arena_free(&arena);
    return CHUNK_BYTES + td_cost_memory(&cost, CHUNK_BYTES);
}

/* ---- Reading ---- */

typedef struct source {
    td_reader reader;
    td_scratch chunk;
} source;

static source source_for(const td_work *work)
{
    return (source){.reader = {work->engine, .cancel = work->cancel}};
}

static td_status read_chunk(source *s, const td_array *array, uint64_t at, size_t length,
                            uint64_t end, td_error *err)
{
    TD_TRY(td_check_cancelled(&s->reader.cancel, err));
    TD_TRY(td_scratch_reserve(&s->chunk, length, err));
    TD_TRY(td_reader_read(s->chunk.data, &s->reader, array, at, length, end, err));
    return td_open_files_check(&s->reader.files, err);
}

static void close_source(source *s)
{
    td_reader_close(&s->reader);
    free(s->chunk.data);
}

static void report_progress(const td_work *work, uint64_t bytes)
{
    if (work->progress)
        work->progress(work->cancel.caller, bytes);
}

/* ---- Values ---- */

typedef struct spans {
    const td_work *work;
    const td_pass *pass;
    td_output outputs[2];
    uint64_t length;
    uint8_t *results;
} spans;

static td_status reduce_span(void *result, source *sources, const spans *s, uint64_t first,
                             td_error *err)
{
    const td_pass *pass = s->pass;
    const td_entry *entry = &pass->subjects[0].entry;
    double stored_per_value = (double)entry->stored->bytes / (double)td_entry_elements(entry);
    td_values tile = {.reducers = &td_pool_kernels(s->work->engine->pool)->reduce};
    uint64_t end = td_min(first + s->length, pass->elements);
    while (first < end) {
        size_t count = td_min(CHUNK_BYTES / sizeof(double), end - first);
        for (size_t i = 0; i < pass->subject_count; i++)
            TD_TRY(read_chunk(&sources[i], s->outputs[i].array, first * sizeof(double),
                              count * sizeof(double), end * sizeof(double), err));
        for (size_t at = 0; at < count; at += TD_TILE_VALUES) {
            for (size_t i = 0; i < pass->subject_count; i++)
                tile.of[i] = (double *)(void *)sources[i].chunk.data + at;
            tile.first = first + at;
            tile.count = td_min(TD_TILE_VALUES, count - at);
            pass->add_tile(result, &tile, pass->context);
        }
        first += count;
        report_progress(s->work, (uint64_t)((double)count * stored_per_value));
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
    source sources[] = {source_for(s->work), source_for(s->work)};
    td_status status = reduce_span(s->results + index * result_stride(s->pass), sources, s,
                                   index * s->length, err);
    close_source(&sources[0]);
    close_source(&sources[1]);
    return status;
}

static td_status run_pass(void *result, td_arena *arena, const td_work *work, const td_pass *pass,
                          td_error *err)
{
    uint64_t tiles = td_ceil_div(pass->elements, TD_TILE_VALUES);
    spans s = {.work = work,
               .pass = pass,
               .length = td_max(MIN_SPAN_VALUES, td_ceil_div(tiles, MAX_SPANS) * TD_TILE_VALUES)};
    for (size_t i = 0; i < pass->subject_count; i++) {
        TD_TRY(plan_values(&s.outputs[i], arena, work, &pass->subjects[i], err));
        /* Each span would inflate all that comes before it in a streamed tensor, and pass over the
         * whole of a transposed one. */
        const td_tensor *tensor = s.outputs[i].stored;
        if (tensor->flags & TD_TENSOR_STAGED || (tensor->extra && tensor->extra->strides))
            s.length = td_max(pass->elements, 1);
    }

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

td_status td_pass_run(void *result, const td_work *work, const td_pass *pass, td_error *err)
{
    td_arena arena = {0};
    td_status status = run_pass(result, &arena, work, pass, err);
    td_arena_free(&arena);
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

static td_status read_bytes(td_hash *hash, const td_work *work, const td_array *array,
                            td_error *err)
{
    source s = source_for(work);
    td_status status = TD_OK;
    for (uint64_t at = 0; at < array->bytes && status == TD_OK; at += CHUNK_BYTES) {
        size_t length = td_min(CHUNK_BYTES, array->bytes - at);
        status = read_chunk(&s, array, at, length, array->bytes, err);
        if (status == TD_OK && hash)
            td_hash_bytes(hash, s.chunk.data, length);
        report_progress(work, length);
    }
    close_source(&s);
    return status;
}

td_status td_pass_stored(td_hash *hash, const td_work *work, const td_subject *subject,
                         td_error *err)
{
    td_arena arena = {0};
    td_output output;
    td_status status = plan_stored(&output, &arena, work, subject, err);
    if (status == TD_OK)
        status = read_bytes(hash, work, output.array, err);
    td_arena_free(&arena);
    return status;
}

td_status td_pass_unknown(const td_work *work, const td_entry *entry, td_error *err)
{
    const td_tensor *tensor = entry->stored;
    td_extent extent = td_model_extent_of(entry->model, tensor);
    uint64_t size = extent.file->stamp.size;
    uint64_t length = td_min(td_max(tensor->bytes, tensor->extra ? tensor->extra->file_bytes : 0),
                             size - td_min(extent.offset, size));
    td_arena arena = {0};
    const td_array *bytes = td_stored_bytes(&arena, entry->model, extent, length);
    td_status status = bytes ? read_bytes(NULL, work, bytes, err) : td_fail_memory(err);
    td_arena_free(&arena);
    return status;
}
