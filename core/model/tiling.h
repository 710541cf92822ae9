/* How the pieces of a tensor fill it, as a tree of cuts. Each cut goes right through its region,
 * along one axis:
 *
 *   +---+-------+       axis 0 --+-- axis 1 --+-- a
 *   | a |   b   |                |            +-- b
 *   +---+-+-----+                +-- axis 1 --+-- c
 *   |  c  |  d  |                             +-- d
 *   +-----+-----+
 *
 * Building the tree proves that there is no gap and no overlap. A reader searches it for the pieces
 * under a selection. */
#pragma once

#include "core/formats/table.h"

typedef struct td_tile {
    uint64_t start; /* along its parent's axis */
    union {
        const struct td_tile *tiles; /* by start */
        td_piece *piece;
    };
    uint32_t count; /* of its tiles; 0 if it is a piece */
    /* The most pieces that take turns when it is read in row-major order. */
    uint32_t interleaved;
    uint8_t axis;
} td_tile;

/* Reorders the pieces, which must lie within the shape and not be empty. Of replicas it takes the
 * one in the first file. Errors name pieces by `file_names`. */
td_status td_tile_pieces(td_tile *root, td_piece *pieces, size_t count, const uint64_t *shape,
                         const char *const *file_names, td_arena *arena, td_error *err);
