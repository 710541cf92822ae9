#include "core/view/view.h"

#include <assert.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/view/compute.h"

/* Bytes that are only copied have no workers to feed, and gain nothing from longer chunks. */
enum { STORED_CHUNK_BYTES = 512 * 1024 };

typedef enum segment_kind { LITERAL, EXTENT, COMPUTED } segment_kind;

typedef struct segment {
    segment_kind kind;
    union {
        const char *literal;
        const td_file *file;
        const td_output *output;
    };
    uint64_t offset; /* of its first byte in the literal, the file or the output */
    uint64_t length;
    uint64_t start; /* in the view */
} segment;

typedef struct segment_list {
    td_buffer items;
    uint64_t length;
} segment_list;

struct td_view {
    td_model *model;
    segment_list segments;
    td_buffer taken; /* td_buffer: those that literals lie in */
    size_t chunk_bytes;
    td_arena arena;
    td_computer computer;
};

td_status td_view_new(td_view **view, td_model *model, const td_engine *engine, td_error *err)
{
    *view = malloc(sizeof **view);
    if (!*view)
        return td_fail_memory(err);
    **view = (td_view){.model = td_model_ref(model),
                       .chunk_bytes = STORED_CHUNK_BYTES,
                       .computer = {.pool = engine->pool, .source.staging = engine->staging}};
    return TD_OK;
}

void td_view_free(td_view *view)
{
    if (!view)
        return;
    td_computer_free(&view->computer);
    td_buffer_free(&view->segments.items);
    for (size_t i = 0; i < TD_ITEM_COUNT(&view->taken, td_buffer); i++)
        td_buffer_free(&TD_ITEMS(&view->taken, td_buffer)[i]);
    td_buffer_free(&view->taken);
    td_arena_free(&view->arena);
    td_model_unref(view->model);
    free(view);
}

static td_status append(segment_list *list, segment s, td_error *err)
{
    s.start = list->length;
    if (!td_add_size(&list->length, list->length, s.length))
        return td_fail(err, TD_RESULT_TOO_LARGE, "the result's size overflows; ask for less");
    if (s.length)
        td_buffer_append(&list->items, &s, sizeof s);
    return td_buffer_check(&list->items, err);
}

static td_status append_literal(segment_list *list, td_arena *arena, td_text bytes, td_error *err)
{
    if (!bytes.length)
        return TD_OK;
    const char *copy = td_arena_copy(arena, bytes.data, bytes.length);
    return copy ? append(list, (segment){LITERAL, .literal = copy, .length = bytes.length}, err)
                : td_fail_memory(err);
}

td_status td_view_plan(const td_output **output, td_view *view, const td_tensor *tensor,
                       const td_query *ask, td_error *err)
{
    td_output *planned = td_arena_alloc(&view->arena, sizeof *planned);
    *output = planned;
    if (!planned)
        return td_fail_memory(err);
    return td_output_plan(planned, view->model, tensor, ask, view->computer.pool, &view->arena,
                          err);
}

td_status td_view_add_constant(td_view *view, td_text bytes, td_error *err)
{
    return append(&view->segments,
                  (segment){LITERAL, .literal = bytes.data, .length = bytes.length}, err);
}

td_status td_view_take_literal(td_view *view, td_buffer *bytes, td_error *err)
{
    td_buffer taken = *bytes;
    *bytes = (td_buffer){0};
    if (!taken.failed)
        td_buffer_append(&view->taken, &taken, sizeof taken);
    if (!taken.failed && !view->taken.failed)
        return td_view_add_constant(view, td_text_in(&taken), err);
    td_buffer_free(&taken);
    return td_fail_memory(err);
}

td_status td_view_add_file(td_view *view, const td_file *file, td_error *err)
{
    return append(&view->segments, (segment){EXTENT, .file = file, .length = file->stamp.size},
                  err);
}

td_status td_view_add_output(td_view *view, const td_output *output, td_error *err)
{
    segment s = {COMPUTED, .output = output, .length = output->bytes};
    if (output->is_extent)
        s = (segment){EXTENT, .file = td_model_file_of(view->model, output->tensor),
                      .offset = output->extent_offset, .length = output->bytes};
    else
        view->chunk_bytes = td_max(
            view->chunk_bytes, td_pool_chunk_bytes(view->computer.pool, output->conversion.device));
    return append(&view->segments, s, err);
}

static const segment *segment_at(const td_view *view, uint64_t at)
{
    const segment *segments = TD_ITEMS(&view->segments.items, segment);
    size_t low = 0, high = TD_ITEM_COUNT(&view->segments.items, segment);
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(segments[middle].start <= at ? &low : &high) = middle;
    }
    return &segments[low];
}

/* The part of the view's range [at, at + length) that lies in the segment holding `at`. */
static segment part_at(const td_view *view, uint64_t at, uint64_t length)
{
    assert(length && at < view->segments.length && length <= view->segments.length - at);
    segment part = *segment_at(view, at);
    part.offset += at - part.start;
    part.length = td_min(length, part.length - (at - part.start));
    return part;
}

td_status td_view_splice(td_view *view, const td_piece *pieces, size_t count, td_error *err)
{
    segment_list spliced = {0};
    td_status status = TD_OK;
    for (const td_piece *piece = pieces; piece < pieces + count && status == TD_OK; piece++) {
        status = append_literal(&spliced, &view->arena, piece->prefix, err);
        for (uint64_t done = 0; done < piece->length && status == TD_OK;) {
            segment part = part_at(view, piece->first + done, piece->length - done);
            status = append(&spliced, part, err);
            done += part.length;
        }
    }
    td_buffer_free(status == TD_OK ? &view->segments.items : &spliced.items);
    if (status == TD_OK)
        view->segments = spliced;
    return status;
}

void td_view_hash(td_hash *hash, const td_view *view)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&view->segments.items, segment); i++) {
        const segment *s = &TD_ITEMS(&view->segments.items, segment)[i];
        td_hash_bytes(hash, (uint64_t[]){s->kind, s->offset, s->length}, 3 * sizeof(uint64_t));
        if (s->kind == LITERAL)
            td_hash_bytes(hash, s->literal + s->offset, s->length);
        else if (s->kind == EXTENT)
            td_hash_field(hash, s->file->name, strlen(s->file->name));
        else
            td_output_hash(hash, s->output);
    }
}

uint64_t td_view_length(const td_view *view)
{
    return view->segments.length;
}

size_t td_view_chunk_bytes(const td_view *view)
{
    return view->chunk_bytes;
}

td_view_cost td_view_cost_of(const td_view *view, size_t chunk)
{
    td_view_cost cost = {0};
    size_t count = TD_ITEM_COUNT(&view->segments.items, segment);
    for (size_t i = 0; i < count; i++) {
        const segment *s = &TD_ITEMS(&view->segments.items, segment)[i];
        if (s->kind != COMPUTED)
            continue;
        cost.computes = true;
        cost.stages |= (s->output->tensor->flags & TD_TENSOR_STAGED) != 0;
        cost.memory = td_max(cost.memory, td_compute_memory(s->output, chunk));
        if (td_output_is_converted(s->output) && cost.device != TD_DEVICE_CUDA)
            cost.device = s->output->conversion.device;
    }
    cost.memory += count * (sizeof(segment) + sizeof(td_output));
    for (size_t i = 0; i < TD_ITEM_COUNT(&view->taken, td_buffer); i++)
        cost.memory += TD_ITEMS(&view->taken, td_buffer)[i].length;
    return cost;
}

td_status td_view_open_file(td_view *view, const td_file *file, td_error *err)
{
    return td_source_open_file(&view->computer.source, file, err);
}

td_status td_view_prepare(td_view *view, td_error *err)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&view->segments.items, segment); i++) {
        const segment *s = &TD_ITEMS(&view->segments.items, segment)[i];
        if (s->kind == EXTENT)
            return td_view_open_file(view, s->file, err);
        if (s->kind == COMPUTED)
            return td_source_open_tensor(&view->computer.source,
                                         td_model_file_of(view->model, s->output->tensor),
                                         s->output->tensor, err);
    }
    return TD_OK;
}

static td_status read_part(uint8_t *dst, td_view *view, const segment *part, td_error *err)
{
    if (part->kind == LITERAL) {
        memcpy(dst, part->literal + part->offset, part->length);
        return TD_OK;
    }
    if (part->kind == COMPUTED)
        return td_compute(dst, &view->computer, view->model, part->output, part->offset,
                          part->length, err);
    TD_TRY(td_view_open_file(view, part->file, err));
    return td_file_read(dst, part->file, view->computer.source.fd, part->offset, part->length, err);
}

td_status td_view_read(td_view *view, void *dst, uint64_t at, size_t length, td_error *err)
{
    for (size_t done = 0; done < length;) {
        segment part = part_at(view, at + done, td_view_length(view) - at - done);
        view->computer.wanted_end = part.offset + part.length;
        part.length = td_min(part.length, length - done);
        TD_TRY(read_part((uint8_t *)dst + done, view, &part, err));
        done += part.length;
        if (part.kind == COMPUTED && at + done == part.start + segment_at(view, part.start)->length)
            TD_TRY(td_source_verify(&view->computer.source, err));
    }
    return td_source_check(&view->computer.source, err);
}

bool td_view_is_extent(td_extent *extent, const td_view *view)
{
    const segment *only = TD_ITEMS(&view->segments.items, segment);
    const td_source *source = &view->computer.source;
    if (view->segments.items.length != sizeof *only || only->kind != EXTENT ||
        only->file != source->file)
        return false;
    *extent = (td_extent){only->file, source->fd, only->offset};
    return true;
}
