#include "core/view/view.h"

#include <assert.h>

#include "core/array/nodes.h"
#include "core/base/util.h"

enum {
    /* Bytes that are only copied have no workers to feed, and gain nothing from longer chunks. */
    STORED_CHUNK_BYTES = 512 * 1024,
    /* A range over more segments than this is assumed to cost as much as its whole view. */
    MAX_COSTED_SEGMENTS = 64,
};

typedef struct segment {
    enum { TEXT, ARRAY, RANGE } kind;
    union {
        const char *text;
        const td_array *array;
        const td_view *view;
    };
    uint64_t offset; /* of a range, in the other view */
    uint64_t start;  /* in this view. It ends where the next one starts */
} segment;

static const segment *first_segment(const td_view *view)
{
    return TD_ITEMS(&view->segments, segment);
}

static size_t count_segments(const td_view *view)
{
    return TD_ITEM_COUNT(&view->segments, segment);
}

static uint64_t end_of(const td_view *view, const segment *s)
{
    return s + 1 < first_segment(view) + count_segments(view) ? s[1].start : view->length;
}

static const segment *segment_at(const td_view *view, uint64_t at)
{
    assert(at < view->length);
    const segment *segments = first_segment(view);
    size_t low = 0, high = count_segments(view);
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(segments[middle].start <= at ? &low : &high) = middle;
    }
    return &segments[low];
}

/* ---- Building ---- */

static void free_segments(void *view)
{
    td_buffer_free(&((td_view *)view)->segments);
}

td_status td_view_new(td_view **view, td_arena *arena, td_error *err)
{
    *view = td_arena_copy(arena, &(td_view){.arena = arena}, sizeof **view);
    return *view ? td_arena_defer(arena, free_segments, *view, err) : td_fail_memory(err);
}

static td_status append(td_view *view, segment s, uint64_t length, td_error *err)
{
    s.start = view->length;
    if (!td_add_size(&view->length, view->length, length))
        return td_fail(err, TD_RESULT_TOO_LARGE, "the result's size overflows; ask for less");
    if (length)
        td_buffer_append(&view->segments, &s, sizeof s);
    view->arena->bytes += sizeof s;
    return td_buffer_check(&view->segments, err);
}

td_status td_view_add_text(td_view *view, td_text text, td_error *err)
{
    return append(view, (segment){TEXT, .text = text.data}, text.length, err);
}

td_status td_view_add_buffer(td_view *view, td_buffer *buffer, td_error *err)
{
    TD_TRY(td_arena_adopt(view->arena, buffer, err));
    return td_view_add_text(view, td_text_in(buffer), err);
}

td_status td_view_add_array(td_view *view, const td_array *array, td_error *err)
{
    if (!array)
        return td_fail_memory(err);
    if (array->bytes)
        td_cost_include(&view->cost, td_array_cost(array));
    return append(view, (segment){ARRAY, .array = array}, array->bytes, err);
}

static td_cost cost_of_range(const td_view *view, uint64_t first, uint64_t length)
{
    td_cost cost = {0};
    if (!length || !view->cost.computes)
        return cost;
    const segment *s = segment_at(view, first), *last = segment_at(view, first + length - 1);
    if (last - s >= MAX_COSTED_SEGMENTS)
        return view->cost;
    for (; s <= last; s++) {
        uint64_t from = td_max(first, s->start), to = td_min(first + length, end_of(view, s));
        if (s->kind == ARRAY)
            td_cost_include(&cost, td_array_cost(s->array));
        else if (s->kind == RANGE)
            td_cost_include(&cost, cost_of_range(s->view, s->offset + from - s->start, to - from));
    }
    return cost;
}

td_status td_view_add_range(td_view *view, const td_view *other, uint64_t first, uint64_t length,
                            td_error *err)
{
    td_cost_include(&view->cost, cost_of_range(other, first, length));
    return append(view, (segment){RANGE, .view = other, .offset = first}, length, err);
}

/* ---- Using ---- */

td_status td_view_tag(char tag[TD_TAG_DIGITS + 1], const td_view *view, const char *revision,
                      td_error *err)
{
    td_hash hash = td_hash_begin();
    td_hash_bytes(&hash, revision, TD_TAG_DIGITS);
    for (size_t i = 0; i < count_segments(view); i++) {
        const segment *s = &first_segment(view)[i];
        uint64_t length = end_of(view, s) - s->start;
        assert(s->kind != RANGE);
        td_hash_bytes(&hash, (uint64_t[]){s->kind, length}, 2 * sizeof(uint64_t));
        if (s->kind == TEXT)
            td_hash_bytes(&hash, s->text, length);
        else
            td_array_hash(&hash, s->array);
    }
    return td_hash_end_tag(tag, &hash, err);
}

td_text td_view_header(const td_view *view)
{
    const segment *s = first_segment(view);
    return view->length && s->kind == TEXT ? (td_text){s->text, end_of(view, s)} : td_text_of("");
}

/* Neighbours count as one run if they are neighbours in the file too, as in most exports. */
static bool find_extent(td_extent *extent, const td_view *view, uint64_t first, uint64_t length)
{
    for (uint64_t at = first, step; at < first + length; at += step) {
        const segment *s = segment_at(view, at);
        uint64_t from = s->offset + at - s->start;
        step = td_min(first + length, end_of(view, s)) - at;
        td_extent part;
        if (s->kind == ARRAY && td_array_find_extent(&part, s->array))
            part.offset += from;
        else if (s->kind != RANGE || !find_extent(&part, s->view, from, step))
            return false;
        if (at == first)
            *extent = part;
        else if (part.file != extent->file || part.offset != extent->offset + at - first)
            return false;
    }
    return true;
}

bool td_view_find_extent(td_extent *extent, const td_view *view)
{
    return view->length && find_extent(extent, view, 0, view->length);
}

size_t td_view_chunk_bytes(const td_view *view, const td_reader *reader)
{
    size_t computed = view->cost.computes ? td_reader_chunk_bytes(reader) : 0;
    return td_max(STORED_CHUNK_BYTES, computed);
}

/* The first array in bytes [at, end); or NULL. */
static const td_array *first_array(const td_view *view, uint64_t at, uint64_t end)
{
    const td_array *array = NULL;
    while (at < end && !array) {
        const segment *s = segment_at(view, at);
        uint64_t next = td_min(end, end_of(view, s));
        if (s->kind == ARRAY)
            array = s->array;
        else if (s->kind == RANGE)
            array = first_array(s->view, s->offset + at - s->start, s->offset + next - s->start);
        at = next;
    }
    return array;
}

td_status td_view_prepare(const td_view *view, td_reader *reader, td_error *err)
{
    const td_array *array = first_array(view, 0, view->length);
    if (!array)
        return TD_OK;
    if (!td_array_find_extent(&(td_extent){0}, array))
        TD_TRY(td_reader_open(reader, array, err));
    return td_stored_open_files(&reader->files, array, err);
}

/* For a caller that will go on up to byte `end`. */
static td_status read_range(uint8_t *dst, const td_view *view, td_reader *reader, uint64_t at,
                            size_t length, uint64_t end, td_error *err)
{
    for (size_t step; length; dst += step, at += step, length -= step) {
        const segment *s = segment_at(view, at);
        uint64_t from = s->offset + at - s->start, left = td_min(end, end_of(view, s)) - at;
        step = td_min(length, left);
        if (s->kind == TEXT)
            memcpy(dst, s->text + from, step);
        else if (s->kind == ARRAY)
            TD_TRY(td_reader_read(dst, reader, s->array, from, step, from + left, err));
        else
            TD_TRY(read_range(dst, s->view, reader, from, step, from + left, err));
    }
    return TD_OK;
}

td_status td_view_read(void *dst, const td_view *view, td_reader *reader, uint64_t at,
                       size_t length, td_error *err)
{
    TD_TRY(read_range(dst, view, reader, at, length, view->length, err));
    return td_open_files_check(&reader->files, err);
}
