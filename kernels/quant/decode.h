/* Fast decoding of a quantized weight, from the parts of its planes that are in memory. */
#pragma once

#include "kernels/kernels.h"
#include "kernels/quant/layout.h"

TD_BEGIN_C

/* Rows [top, bottom) and columns [left, right) of a weight. */
typedef struct td_area {
    uint64_t top, bottom, left, right;
} td_area;

/* Bytes [byte, byte + width) of lines [line, line + height) of a plane. With TD_PACK_TILES, a line
 * here is a row of tiles. */
typedef struct td_box {
    uint64_t line, height, byte, width;
} td_box;

/* Cells are loaded as whole words, so this many bytes after a window must be readable. */
enum { TD_WINDOW_PADDING = 4 };

/* The part of a plane that is in memory. If the plane is words_transposed, the window holds its
 * lines and not the file's; td_quant_loops.transpose makes one from the other. */
typedef struct td_window {
    td_area area; /* what can be decoded with it */
    td_box box;
    const uint8_t *data;
    size_t pitch; /* bytes from one line of `data` to the next */
} td_window;

/* The smallest window that covers an area, which must not be empty. The caller supplies `data`,
 * and may raise `pitch`. */
td_window td_window_for(const td_quant_layout *layout, td_plane_id id, td_area area);

/* From one line of the file to the next, where a row of tiles counts as one line. */
static inline uint64_t td_stored_pitch(const td_plane *plane)
{
    return plane->line_bytes * (plane->packing == TD_PACK_TILES ? TD_TILE_LINES : 1);
}

/* The part of the file's lines that a window is filled from. */
static inline td_box td_stored_box(const td_plane *plane, td_box window)
{
    td_box turned = {window.byte / 4, window.width / 4, window.line * 4, window.height * 4};
    return plane->words_transposed ? turned : window;
}

typedef struct td_quant_input {
    td_quant_layout layout;
    td_window windows[TD_PLANE_COUNT];
} td_quant_input;

/* Writes `count` values of a row from `column` on, each rounded once to a float target. The window
 * of every plane must cover them. A group index must name only groups that exist, and there may be
 * at most TD_MAX_INDEXED_GROUPS of those. Only check.h checks that, and the layout. */
void td_quant_decode(uint8_t *dst, const td_kernels *kernels, const td_quant_input *input,
                     td_target to, uint64_t row, uint64_t column, size_t count);

TD_END_C
