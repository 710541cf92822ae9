/* One description fits every scheme. A weight is a matrix, and with the cell of each plane that
 * covers (row, column), in f32 and in this order,
 *
 *     value = (code - (zero + zero_offset)) * scale + bias
 *
 * followed by at most one more step, its td_last_step. */
#pragma once

#include "core/formats/table.h"

enum {
    TD_TENSOR_DECODED = 1 << 7, /* beside the TD_TENSOR_* flags that importers set */
    TD_MAX_COMPANIONS = 6,
};

/* A span that covers any weight. */
#define TD_WHOLE ((uint64_t)INT64_MAX)

/* How the cells of a line lie in its bytes. */
typedef enum td_packing {
    TD_PACK_STREAM,      /* a little-endian string of bits */
    TD_PACK_WHOLE_WORDS, /* the same, but no cell straddles two 32-bit words */
    TD_PACK_HIGH_FIRST,  /* nibbles, the even one in the high half of its byte */
    TD_PACK_AWQ,         /* nibbles, each eight in the order 0 2 4 6 1 3 5 7 */
    TD_PACK_AWQ_ROWS,    /* a cell is a word with such nibbles of eight rows */
    TD_PACK_TILES,       /* bytes, in cuBLAS's tiles of 128 lines by 4 cells */
} td_packing;

/* A tensor seen as lines of cells, each cell covering row_span x column_span of the weight. */
typedef struct td_plane {
    const td_tensor *tensor; /* NULL where the scheme has no such plane */
    uint64_t row_span, column_span;
    uint64_t line_bytes; /* as stored */
    td_dtype dtype;      /* what a cell means; TD_DTYPE_UNKNOWN: an unsigned number */
    td_packing packing;
    unsigned bits;
    bool transposed;       /* lines are columns of the weight, not rows */
    bool words_transposed; /* the file holds the transpose of the lines' 32-bit words */
} td_plane;

typedef enum td_last_step {
    TD_LAST_NONE,
    TD_LAST_MULTIPLY, /* by `outer` */
    TD_LAST_DIVIDE,   /* by `outer`, or without one by `constant` */
    TD_LAST_NESTED,   /* not after but before: scale = scale_map[scale] * outer + constant */
} td_last_step;

typedef enum td_index_state {
    TD_INDEX_UNREAD,
    TD_INDEX_IN_ORDER,
    TD_INDEX_SHUFFLED
} td_index_state;

typedef struct td_weight {
    td_tensor_extra extra; /* of `tensor`; first, so that one leads to the other */
    td_tensor tensor;      /* the decoded one */
    const char *scheme;
    const char *refusal; /* why it cannot be decoded. If set, only codes.tensor is too */

    uint64_t rows, columns;
    uint64_t matrix_rows; /* spans start anew with each matrix of a stack */
    td_plane codes, scales, zeros, biases, outer;
    td_plane group_index;                  /* each column's group, in place of column / span */
    const td_tensor *code_map, *scale_map; /* 16 and 256 F32 values that the cells select */
    float zero_offset, constant;
    td_last_step last_step;
    _Atomic(td_index_state) index_state;

    const td_tensor *companions[TD_MAX_COMPANIONS];
    size_t companion_count;
} td_weight;

static inline const td_weight *td_weight_behind(const td_tensor *decoded)
{
    return (const td_weight *)decoded->extra;
}

/* Which of the plane's cells, counting down the weight, covers this row. */
static inline uint64_t td_cell_of_row(const td_weight *weight, const td_plane *plane, uint64_t row)
{
    uint64_t height = weight->matrix_rows, span = plane->row_span;
    if (span == 1 || span == TD_WHOLE)
        return span == 1 ? row : 0;
    return row / height * ((height + span - 1) / span) + row % height / span;
}

/* Where a line's cell begins, were the nibbles of a word in their natural order. */
static inline uint64_t td_bit_of_cell(const td_plane *plane, uint64_t cell)
{
    if (plane->packing != TD_PACK_WHOLE_WORDS)
        return cell * plane->bits;
    unsigned each = 32 / plane->bits;
    return cell / each * 32 + cell % each * plane->bits;
}
