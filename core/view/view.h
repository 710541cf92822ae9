/* Every binary body is a view: a list of segments whose lengths are known before anything is read.
 * A segment is text in memory, an array, or a range of another view. A view can fill a buffer with
 * any range of itself. Once it is built it does not change, so requests can share it. */
#pragma once

#include "core/array/array.h"
#include "core/base/text.h"

typedef struct td_view {
    uint64_t length;
    td_cost cost;
    td_buffer segments;
    td_arena *arena;
} td_view;

/* ---- Building. What is added must live as long as the arena. ---- */

td_status td_view_new(td_view **view, td_arena *arena, td_error *err);
td_status td_view_add_text(td_view *view, td_text text, td_error *err);
/* Takes over the buffer's bytes, even if it fails. */
td_status td_view_add_buffer(td_view *view, td_buffer *buffer, td_error *err);
/* A NULL array means that its constructor ran out of memory, and fails. */
td_status td_view_add_array(td_view *view, const td_array *array, td_error *err);
td_status td_view_add_range(td_view *view, const td_view *other, uint64_t first, uint64_t length,
                            td_error *err);

/* ---- Using ---- */

/* A tag that changes with the view's bytes, and with the revision. The view must have no ranges. */
td_status td_view_tag(char tag[TD_TAG_DIGITS + 1], const td_view *view, const char *revision,
                      td_error *err);
/* The text that the view begins with. */
td_text td_view_header(const td_view *view);
/* Whether the whole view is one run of a file, which sendfile could send. */
bool td_view_find_extent(td_extent *extent, const td_view *view);
/* The largest chunk that is worth reading at a time. */
size_t td_view_chunk_bytes(const td_view *view, const td_reader *reader);

/* Opens the first array, and stages it if it needs that, so that an error shows before any byte is
 * sent. */
td_status td_view_prepare(const td_view *view, td_reader *reader, td_error *err);
/* Gives bytes of the indexed files or fails; never bytes of a file that was being written to. */
td_status td_view_read(void *dst, const td_view *view, td_reader *reader, uint64_t at,
                       size_t length, td_error *err);
