/* Every binary body is a view: a list of segments whose lengths follow from headers alone. A
 * segment is literal memory, an extent of a file, or an output that is computed when it is read. A
 * view has a length and can fill a buffer with any range of itself. One thread uses it at a time.
 */
#pragma once

#include "core/source/staging.h"
#include "core/view/output.h"

typedef struct td_view td_view;

/* What all views share. */
typedef struct td_engine {
    td_pool *pool;
    td_staging *staging;
} td_engine;

/* The view keeps the model alive. */
td_status td_view_new(td_view **view, td_model *model, const td_engine *engine, td_error *err);
void td_view_free(td_view *view);

/* ---- Building ---- */

/* The output lives as long as the view. */
td_status td_view_plan(const td_output **output, td_view *view, const td_tensor *tensor,
                       const td_query *ask, td_error *err);
/* Takes over the buffer's bytes, or frees them; either way it is left empty. */
td_status td_view_take_literal(td_view *view, td_buffer *bytes, td_error *err);
/* The bytes must outlive the view. */
td_status td_view_add_constant(td_view *view, td_text bytes, td_error *err);
td_status td_view_add_file(td_view *view, const td_file *file, td_error *err);
td_status td_view_add_output(td_view *view, const td_output *output, td_error *err);

typedef struct td_piece {
    td_text prefix;
    uint64_t first, length;
} td_piece;

/* Replaces the view by these ranges of it, each after its literal prefix. */
td_status td_view_splice(td_view *view, const td_piece *pieces, size_t count, td_error *err);

/* Hashes all that decides the view's bytes, given the model's revision. */
void td_view_hash(td_hash *hash, const td_view *view);

/* ---- Reading ---- */

uint64_t td_view_length(const td_view *view);
/* The most that is worth reading at a time. */
size_t td_view_chunk_bytes(const td_view *view);

typedef struct td_view_cost {
    bool computes;    /* it is more than literals and extents */
    bool stages;      /* even one byte of it may take decoding a whole tensor */
    td_device device; /* that converts for it, the GPU if both do; TD_DEVICE_AUTO for none */
    uint64_t memory;  /* about the most that it holds, besides the buffer that it fills */
} td_view_cost;

td_view_cost td_view_cost_of(const td_view *view, size_t chunk);

/* Opens the file, checking that it is the one indexed, and keeps it open for reads to come. */
td_status td_view_open_file(td_view *view, const td_file *file, td_error *err);
/* Stages the first tensor if it needs that, so that a fault shows before any byte is sent. */
td_status td_view_prepare(td_view *view, td_error *err);
/* Gives bytes of the indexed files or fails; never bytes of a file that was being written to. */
td_status td_view_read(td_view *view, void *dst, uint64_t at, size_t length, td_error *err);

typedef struct td_extent {
    const td_file *file;
    int fd; /* borrowed from the view */
    uint64_t offset;
} td_extent;

/* Whether the whole view is one extent of the file that it has open, which sendfile could send. */
bool td_view_is_extent(td_extent *extent, const td_view *view);
