/* It allows what is known to decode, so a new packing or plane is refused until it is listed. */
#include "kernels/quant/check.h"

#include <assert.h>

#include "kernels/number.h"

const char *const td_plane_names[] = {"codes",       "scales",   "zeros",     "biases", "outer",
                                      "group_index", "code_map", "scale_map", NULL};
const char *const td_packing_names[] = {"stream",   "whole_words", "high_first", "awq",
                                        "awq_rows", "tiles",       NULL};
const char *const td_last_step_names[] = {"none", "multiply", "divide", NULL};

static_assert(sizeof td_plane_names / sizeof(char *) == TD_PLANE_COUNT + 1, "name every plane");

/* ---- One plane ---- */

static bool is_same_plane(const td_plane *a, td_plane b)
{
    return a->row_span == b.row_span && a->column_span == b.column_span &&
           a->line_bytes == b.line_bytes && a->dtype == b.dtype && a->packing == b.packing &&
           a->bits == b.bits && a->transposed == b.transposed &&
           a->words_transposed == b.words_transposed;
}

static bool holds_fields(const td_plane *plane)
{
    return !plane->dtype && plane->bits <= 8 &&
           (plane->packing == TD_PACK_STREAM || plane->packing == TD_PACK_WHOLE_WORDS);
}

static bool holds_numbers(const td_plane *plane)
{
    if (!plane->dtype || (unsigned)plane->dtype >= TD_DTYPE_COUNT)
        return false;
    const td_dtype_info *type = &td_dtypes[plane->dtype];
    bool is_tiled = plane->packing == TD_PACK_TILES && plane->bits == 8 && !plane->transposed;
    return type->block_elements == 1 && type->block_bytes <= sizeof(float) &&
           plane->bits == 8 * type->block_bytes && !plane->words_transposed &&
           (plane->packing == TD_PACK_STREAM || is_tiled);
}

static bool are_codes(const td_quant_layout *layout, const td_plane *plane)
{
    if (plane->transposed || plane->column_span != 1)
        return false;
    if (plane->packing == TD_PACK_AWQ_ROWS)
        return !plane->dtype && plane->bits == 32 && plane->row_span == 8 &&
               layout->matrix_rows == layout->rows;
    bool are_nibbles = (!plane->dtype || plane->dtype == TD_F4) && plane->bits == 4 &&
                       (plane->packing == TD_PACK_STREAM || plane->packing == TD_PACK_HIGH_FIRST);
    return plane->row_span == 1 && (are_nibbles || holds_fields(plane) || holds_numbers(plane));
}

static bool has_known_cells(const td_quant_layout *layout, td_plane_id id)
{
    const td_plane *plane = &layout->planes[id];
    switch (id) {
    case TD_PLANE_CODES:
        return are_codes(layout, plane);
    case TD_PLANE_GROUP_INDEX:
        return is_same_plane(plane, (td_plane){TD_WHOLE, 1, plane->line_bytes, TD_I32, .bits = 32});
    case TD_PLANE_CODE_MAP:
        return is_same_plane(plane, td_map_plane(16));
    case TD_PLANE_SCALE_MAP:
        return is_same_plane(plane, td_map_plane(256));
    default:
        return holds_fields(plane) || holds_numbers(plane) ||
               (plane->packing == TD_PACK_AWQ && !plane->dtype && plane->bits == 4);
    }
}

static const char *check_plane(const td_quant_layout *layout, td_plane_id id, uint64_t bytes)
{
    const td_plane *plane = &layout->planes[id];
    if (!td_plane_exists(plane))
        return is_same_plane(plane, (td_plane){0}) ? NULL : "a plane has cells of no bits";
    if (!plane->row_span || plane->row_span > TD_WHOLE || !plane->column_span ||
        plane->column_span > TD_WHOLE)
        return "a span is out of range";
    if (!has_known_cells(layout, id))
        return "a plane's type, bits, spans and packing do not go together";
    if (!plane->line_bytes || plane->line_bytes > UINT64_MAX / TD_TILE_LINES)
        return "the length of a line is out of range";

    td_area all = {0, layout->rows, 0, layout->columns};
    td_box box = td_stored_box(plane, td_window_for(layout, id, all).box);
    uint64_t pitch = td_stored_pitch(plane);
    return box.width <= pitch && box.height <= bytes / pitch
               ? NULL
               : "a plane is too small for the weight";
}

/* ---- The planes together ---- */

static const char *check_formula(const td_quant_layout *l)
{
    bool has_zeros = td_plane_exists(&l->zeros), has_biases = td_plane_exists(&l->biases);
    bool has_outer = td_plane_exists(&l->outer), is_indexed = td_plane_exists(&l->group_index);
    uint64_t span = l->scales.column_span;
    if ((has_zeros && l->zeros.column_span != span) ||
        (has_biases && l->biases.column_span != span))
        return "the zeros or biases have other groups than the scales";
    if (is_indexed && (has_biases || td_groups_in_row(l) > TD_MAX_INDEXED_GROUPS))
        return "a group index comes with biases, or with too many groups";
    if (l->scales_divide && (has_zeros || has_biases || is_indexed))
        return "scales that divide come with zeros, biases or a group index";
    if (td_plane_exists(&l->code_map) && (l->codes.dtype || l->codes.bits != 4))
        return "a code map needs codes of 4 bits";
    if (td_plane_exists(&l->scale_map))
        return l->scales.dtype == TD_U8 && has_outer && l->outer.column_span % span == 0 &&
                       !is_indexed && l->last_step == TD_LAST_NONE
                   ? NULL
                   : "a scale map does not fit the other planes";

    bool is_for_rows = l->outer.column_span == TD_WHOLE && l->last_step != TD_LAST_NONE;
    bool is_for_columns = l->outer.column_span == 1 && l->last_step == TD_LAST_DIVIDE;
    if ((unsigned)l->last_step > TD_LAST_DIVIDE || (has_outer && !is_for_rows && !is_for_columns))
        return "the last step does not fit its operand";
    return NULL;
}

const char *td_quant_check(const td_quant_layout *layout, const uint64_t *plane_bytes)
{
    if (!layout->rows || !layout->columns || layout->rows > TD_MAX_LAYOUT_VALUES / layout->columns)
        return "the weight is empty or impossibly large";
    if (!layout->matrix_rows || layout->rows % layout->matrix_rows)
        return "the rows are no whole number of matrices";
    if (!td_plane_exists(&layout->codes) || !td_plane_exists(&layout->scales))
        return "the codes or the scales are missing";
    for (td_plane_id id = 0; id < TD_PLANE_COUNT; id++) {
        const char *fault = check_plane(layout, id, plane_bytes[id]);
        if (fault)
            return fault;
    }
    return check_formula(layout);
}

bool td_groups_exist(const td_quant_layout *layout, const uint8_t *entries, size_t count)
{
    uint64_t groups = td_groups_in_row(layout);
    for (size_t i = 0; i < count; i++)
        if (td_load_u32(entries + 4 * i) >= groups)
            return false;
    return true;
}
