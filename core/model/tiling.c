#include "core/model/tiling.h"

#include <stdlib.h>

#include "core/base/util.h"

/* Real checkpoints nest about one cut for each axis. */
enum { MAX_DEPTH = 32, MAX_PIECES_COMPARED = 1024 };

typedef struct tiler {
    uint64_t low[TD_MAX_RANK], high[TD_MAX_RANK]; /* the region that is being filled */
    size_t ndim;
    const char *const *file_names;
    td_arena *arena;
} tiler;

static uint64_t end_of(const td_piece *piece, size_t axis)
{
    return piece->start[axis] + piece->part.shape[axis];
}

/* ---- Errors ---- */

static td_status fail_gap(tiler *t, size_t axis, uint64_t at, td_error *err)
{
    td_buffer index = {0};
    t->low[axis] = at;
    td_append_shape(&index, t->low, t->ndim);
    td_status status = td_fail(err, TD_INVALID_MODEL,
                               "its pieces leave a gap at %.300s; copy the files of every rank, or "
                               "save the checkpoint again",
                               td_buffer_text(&index));
    td_buffer_free(&index);
    return status;
}

static bool overlap(const td_piece *a, const td_piece *b)
{
    for (size_t axis = 0; axis < a->part.ndim; axis++)
        if (a->start[axis] >= end_of(b, axis) || b->start[axis] >= end_of(a, axis))
            return false;
    return true;
}

/* No cut separates these pieces. Only the message depends on the search, so that is kept short. */
static td_status fail_tangle(const tiler *t, const td_piece *pieces, size_t count, td_error *err)
{
    for (const td_piece *a = pieces; a < pieces + td_min(count, MAX_PIECES_COMPARED); a++)
        for (const td_piece *b = pieces; b < a; b++)
            if (overlap(a, b))
                return td_fail(err, TD_INVALID_MODEL,
                               "its pieces in %.200s and %.200s overlap in part; remove the files "
                               "of any other save from the folder, or save the checkpoint again",
                               t->file_names[b->part.file], t->file_names[a->part.file]);
    return td_fail(err, TD_INVALID_MODEL,
                   "its pieces overlap, leave a gap, or interlock so that no straight cut parts "
                   "them; convert the checkpoint with torch");
}

/* ---- Cutting ---- */

static int start_order(const void *left, const void *right, void *axis)
{
    uint64_t a = ((const td_piece *)left)->start[*(size_t *)axis];
    uint64_t b = ((const td_piece *)right)->start[*(size_t *)axis];
    return (a > b) - (a < b);
}

/* Of pieces that are sorted along the axis, how many come before the first cut, and where it is. */
static size_t before_cut(uint64_t *cut, const td_piece *pieces, size_t count, size_t axis)
{
    size_t taken = 1;
    for (*cut = end_of(pieces, axis); taken < count && pieces[taken].start[axis] < *cut; taken++)
        *cut = td_max(*cut, end_of(&pieces[taken], axis));
    return taken;
}

/* Sorts the pieces along the axis, and counts the tiles that cuts across it make. */
static td_status count_tiles(uint32_t *tiles, tiler *t, td_piece *pieces, size_t count, size_t axis,
                             td_error *err)
{
    size_t sorted = 1;
    while (sorted < count && start_order(&pieces[sorted - 1], &pieces[sorted], &axis) <= 0)
        sorted++;
    if (sorted < count)
        qsort_r(pieces, count, sizeof *pieces, start_order, &axis);
    uint64_t cut = t->low[axis];
    *tiles = 0;
    for (size_t i = 0; i < count; ++*tiles) {
        if (pieces[i].start[axis] != cut)
            return fail_gap(t, axis, cut, err);
        i += before_cut(&cut, pieces + i, count - i, axis);
    }
    return cut == t->high[axis] ? TD_OK : fail_gap(t, axis, cut, err);
}

/* What is left when no cut can be made must be replicas of one piece. */
static td_status choose_replica(td_tile *tile, const tiler *t, td_piece *pieces, size_t count,
                                td_error *err)
{
    tile->count = 0;
    tile->interleaved = 1;
    tile->piece = pieces;
    for (td_piece *piece = pieces + 1; piece < pieces + count; piece++) {
        if (!td_shapes_equal(piece->start, t->ndim, pieces->start, t->ndim) ||
            !td_shapes_equal(piece->part.shape, t->ndim, pieces->part.shape, t->ndim))
            return fail_tangle(t, pieces, count, err);
        if (piece->part.file < tile->piece->part.file)
            tile->piece = piece;
    }
    return TD_OK;
}

static td_status fill(td_tile *tile, tiler *t, td_piece *pieces, size_t count, size_t depth,
                      td_error *err)
{
    size_t axis = 0;
    bool takes_turns = false; /* an earlier axis has several indexes, and each crosses all tiles */
    for (; axis < t->ndim; axis++) {
        TD_TRY(count_tiles(&tile->count, t, pieces, count, axis, err));
        if (tile->count > 1)
            break;
        takes_turns |= t->high[axis] - t->low[axis] > 1;
    }
    if (axis == t->ndim)
        return choose_replica(tile, t, pieces, count, err);
    if (depth == MAX_DEPTH)
        return fail_tangle(t, pieces, count, err);

    td_tile *tiles = td_arena_alloc(t->arena, tile->count * sizeof *tiles);
    if (!tiles)
        return td_fail_memory(err);
    tile->tiles = tiles;
    tile->axis = (uint8_t)axis;
    for (td_tile *next = tiles; count; next++) {
        next->start = t->low[axis] = pieces->start[axis];
        size_t taken = before_cut(&t->high[axis], pieces, count, axis);
        TD_TRY(fill(next, t, pieces, taken, depth + 1, err));
        tile->interleaved = takes_turns ? tile->interleaved + next->interleaved
                                        : (uint32_t)td_max(tile->interleaved, next->interleaved);
        pieces += taken;
        count -= taken;
    }
    t->low[axis] = tiles->start;
    return TD_OK;
}

td_status td_tile_pieces(td_tile *root, td_piece *pieces, size_t count, const uint64_t *shape,
                         const char *const *file_names, td_arena *arena, td_error *err)
{
    tiler t = {.ndim = pieces->part.ndim, .file_names = file_names, .arena = arena};
    memcpy(t.high, shape, t.ndim * sizeof *shape);
    *root = (td_tile){0};
    return count ? fill(root, &t, pieces, count, 0, err) : fail_gap(&t, 0, 0, err);
}
