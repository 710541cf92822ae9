/* How a quantized weight is stored, as plain data. One description fits every scheme.
 *
 * A weight is a matrix. Each of its stored tensors is a plane: lines of cells, where a cell covers
 * row_span x column_span values of the matrix. With the cell of each plane that covers a value,
 *
 *     value = (code - (zero + zero_offset)) * scale + bias
 *
 * in f32 and in this order, followed by the last step. reference.h says the same in code. */
#pragma once

#include "kernels/dtype.h"

/* A span that covers any weight. */
#define TD_WHOLE ((uint64_t)INT64_MAX)

/* How cells lie in bytes. The numbers in the drawings are those of the cells of one line, and
 * words are 32 bits, little-endian. */
typedef enum td_packing {
    /* One string of bits, lowest first. With 3 bits, cell 10 straddles two words:
     *
     *           word 1                        word 0
     *     | ... | 11 | 10 (top bit) |   | 10 (low 2 bits) | 9 | ... | 1 | 0 |
     *                               0   31                                  0 */
    TD_PACK_STREAM,

    /* The same, but each word starts with a new cell. With 3 bits:
     *
     *           word 1                  word 0
     *     | ... | 11 | 10 |   | 2 unused bits | 9 | ... | 1 | 0 |
     *                     0   31                                0 */
    TD_PACK_WHOLE_WORDS,

    /* Nibbles, with the first of each pair in the high half of its byte:
     *
     *      byte 0      byte 1
     *     | 0 | 1 |   | 2 | 3 |
     *     7       0   7       0 */
    TD_PACK_HIGH_FIRST,

    /* Nibbles, eight to a word. Not for the codes, which use the next packing:
     *
     *     | 7 | 5 | 3 | 1 | 6 | 4 | 2 | 0 |
     *     31                              0 */
    TD_PACK_AWQ,

    /* A cell is a whole word (bits = 32, row_span = 8). It holds one column of eight rows, and the
     * numbers in the drawing above are those rows. */
    TD_PACK_AWQ_ROWS,

    /* Cells of a one-byte dtype, in cuBLAS's tiles of 128 lines by 4 cells. Tiles run across and
     * then down, and the plane is padded to whole ones. In a tile, each box here is 4 cells:
     *
     *     byte   0   | line  0 | line 32 | line 64 | line  96 |
     *     byte  16   | line  1 | line 33 | line 65 | line  97 |
     *       ...
     *     byte 496   | line 31 | line 63 | line 95 | line 127 | */
    TD_PACK_TILES,
} td_packing;

enum { TD_TILE_LINES = 128, TD_TILE_CELLS = 4, TD_TILE_BYTES = TD_TILE_LINES * TD_TILE_CELLS };

/* Zeroed means that the scheme has no such plane. */
typedef struct td_plane {
    uint64_t row_span, column_span;
    uint64_t line_bytes; /* of a line of the file */
    td_dtype dtype;      /* of a cell; TD_DTYPE_UNKNOWN: an unsigned number of up to 8 bits */
    td_packing packing;
    unsigned bits;   /* of a cell */
    bool transposed; /* lines are columns of the weight, not rows */
    /* The file holds the transpose of the lines' words. GPTQ's and AWQ's codes are like this:
     *
     *      lines               file
     *     | a0 | a1 | a2 |    | a0 | b0 |
     *     | b0 | b1 | b2 |    | a1 | b1 |
     *                         | a2 | b2 | */
    bool words_transposed;
} td_plane;

typedef enum td_plane_id {
    TD_PLANE_CODES,  /* never `transposed` */
    TD_PLANE_SCALES, /* the columns that one cell covers are a group */
    TD_PLANE_ZEROS,  /* with the column_span of the scales */
    TD_PLANE_BIASES, /* likewise, and never with a group index */
    /* The operand of the last step: one for a whole row or, as a divisor, one for each column. Or,
     * with a scale map, the scale of a run of scales. */
    TD_PLANE_OUTER,
    /* An I32 for each column: its group, in place of column / column_span. */
    TD_PLANE_GROUP_INDEX,
    /* One cell of 16 F32, for 4-bit codes: code = map[code]. */
    TD_PLANE_CODE_MAP,
    /* One cell of 256 F32, for U8 scales: scale = map[scale] * outer + constant. */
    TD_PLANE_SCALE_MAP,
    TD_PLANE_COUNT
} td_plane_id;

/* Its operand is `outer`, or `constant` if there is no such plane. */
typedef enum td_last_step { TD_LAST_NONE, TD_LAST_MULTIPLY, TD_LAST_DIVIDE } td_last_step;

typedef struct td_quant_layout {
    uint64_t rows, columns;
    uint64_t matrix_rows; /* in a stack of matrices, row spans start anew after this many rows */
    union {
        td_plane planes[TD_PLANE_COUNT];
        struct {
            td_plane codes, scales, zeros, biases, outer, group_index, code_map, scale_map;
        };
    };
    float zero_offset, constant;
    td_last_step last_step;
    bool scales_divide; /* code / scale, for a layout without zeros, biases and a group index */
} td_quant_layout;

TD_INLINE bool td_plane_exists(const td_plane *plane)
{
    return plane->bits != 0;
}

TD_INLINE td_plane td_map_plane(unsigned entries)
{
    td_plane map = {TD_WHOLE,       TD_WHOLE,     4 * entries, TD_F32,
                    TD_PACK_STREAM, 32 * entries, false,       false};
    return map;
}

TD_INLINE uint64_t td_groups_in_row(const td_quant_layout *layout)
{
    return (layout->columns + layout->scales.column_span - 1) / layout->scales.column_span;
}

/* Which of the plane's cells, counting down the weight, covers this row. */
TD_INLINE uint64_t td_cell_of_row(const td_quant_layout *layout, const td_plane *plane,
                                  uint64_t row)
{
    uint64_t height = layout->matrix_rows, span = plane->row_span;
    if (span == 1 || span == TD_WHOLE)
        return span == 1 ? row : 0;
    return row / height * ((height + span - 1) / span) + row % height / span;
}

/* The lowest bit of nibble i % 8 in one of AWQ's words. */
TD_INLINE unsigned td_awq_shift(uint64_t i)
{
    return (unsigned)(i % 2 * 16 + i % 8 / 2 * 4);
}

/* The lowest bit of a cell in its line. */
TD_INLINE uint64_t td_bit_of_cell(const td_plane *plane, uint64_t cell)
{
    switch (plane->packing) {
    case TD_PACK_WHOLE_WORDS:
        return cell / (32 / plane->bits) * 32 + cell % (32 / plane->bits) * plane->bits;
    case TD_PACK_HIGH_FIRST:
        return (cell ^ 1) * 4;
    case TD_PACK_AWQ:
        return cell / 8 * 32 + td_awq_shift(cell);
    default:
        return cell * plane->bits;
    }
}

/* The byte of a cell in the row of tiles that holds its line. */
TD_INLINE uint64_t td_byte_in_tiles(uint64_t line, uint64_t cell)
{
    return cell / TD_TILE_CELLS * TD_TILE_BYTES + line % 32 * 16 + line % TD_TILE_LINES / 32 * 4 +
           cell % TD_TILE_CELLS;
}
