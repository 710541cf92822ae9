#include "core/array/planes.h"

#include <strings.h>

#include "kernels/quant/check.h"

/* ---- Any array's bytes, as a matrix ---- */

static td_status read_bytes(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                            td_reach reach, td_error *err)
{
    td_node *input = &node->inputs[0];
    td_reach blocks = {.end = td_ceil_div(reach.end, td_dtypes[input->array->dtype].block_bytes)};
    return td_node_read_bytes(dst, input, first, count, blocks, err);
}

static bool find_extent(td_extent *extent, const td_array *array)
{
    return td_array_find_extent(extent, array->inputs[0]);
}

static const td_array *as_lines(td_arena *arena, const td_array *input, uint64_t line_bytes)
{
    static const td_array_ops ops = {"lines", .read = read_bytes, .hash = td_array_hash_nothing,
                                     .find_extent = find_extent};
    if (!input)
        return NULL;
    uint64_t sizes[] = {input->bytes / line_bytes, line_bytes};
    const uint64_t *shape = td_arena_copy(arena, sizes, sizeof sizes);
    td_array fields = {&ops, TD_U8, 2, 1, shape, &input, 0};
    return shape ? td_array_new(arena, sizeof fields, fields) : NULL;
}

/* ---- Entries ---- */

/* Whether dtype= does nothing but convert what is sent without it, and rows are whole blocks. */
static bool has_rows_of_blocks(const td_entry *entry)
{
    const td_array *values = entry->values;
    if (entry->needs_dtype || !td_can_convert(entry->dtype, TD_TO_F32) ||
        (values ? values->dtype != entry->dtype || td_array_converts_itself(values)
                : entry->stored->flags & TD_TENSOR_PACKED))
        return false;
    uint64_t columns = entry->ndim ? entry->shape[entry->ndim - 1] : 1;
    return columns % td_dtypes[entry->dtype].block_elements == 0;
}

static void cut_line(td_plane *plane, uint64_t columns)
{
    plane->line_bytes = td_ceil_div(columns, plane->column_span) * plane->bits / 8;
}

/* bitsandbytes stores a matrix as one row. If its groups end where its true rows do, the same bytes
 * are also a layout of those rows, of which a client can fetch some columns. */
static void restore_rows(td_quant_layout *layout, uint64_t columns)
{
    uint64_t span = layout->outer.column_span;
    if (layout->rows > 1 || layout->codes.packing != TD_PACK_HIGH_FIRST ||
        !td_plane_exists(&layout->code_map) || columns % 2 ||
        columns % layout->scales.column_span || (span && span % columns && columns % span))
        return;
    layout->rows = layout->matrix_rows = layout->columns / columns;
    layout->columns = columns;
    if (span > columns) {
        layout->outer.row_span = span / columns;
        layout->outer.column_span = columns;
    }
    cut_line(&layout->codes, columns);
    cut_line(&layout->scales, columns);
    if (span)
        cut_line(&layout->outer, columns);
}

td_status td_entry_decoding(td_decoding *decoding, td_quant_layout *layout, const td_entry *entry,
                            td_error *err)
{
    const td_weight *weight = entry->weight;
    *decoding = TD_BY_SERVER;
    td_status status = td_entry_check(entry, err);
    if (status != TD_OK || !td_entry_elements(entry))
        return status == TD_NEEDS_SCALES ? TD_OK : status;
    if (!weight) {
        *decoding = has_rows_of_blocks(entry) ? TD_BY_DTYPE : TD_BY_SERVER;
    } else if (weight->tensors[TD_PLANE_CODES] && !entry->is_derived) {
        *decoding = TD_BY_LAYOUT;
        *layout = weight->layout;
        restore_rows(layout, entry->shape[entry->ndim - 1]);
        if (weight->state == TD_WEIGHT_IN_ORDER) /* then some columns need only their own scales */
            layout->group_index = (td_plane){0};
    }
    return TD_OK;
}

td_status td_entry_to_plane(td_entry *entry, td_text name, td_arena *arena, td_error *err)
{
    td_plane_id id = 0;
    while (id < TD_PLANE_COUNT && strcasecmp(name.data, td_plane_names[id]) != 0)
        id++;
    td_decoding decoding;
    td_quant_layout layout;
    TD_TRY(td_entry_check(entry, err));
    TD_TRY(td_entry_decoding(&decoding, &layout, entry, err));

    if (decoding == TD_BY_DTYPE && id == TD_PLANE_CODES) {
        const td_dtype_info *type = &td_dtypes[entry->dtype];
        uint64_t blocks = entry->ndim ? entry->shape[entry->ndim - 1] / type->block_elements : 1;
        entry->values = as_lines(arena, td_entry_values(arena, entry), blocks * type->block_bytes);
    } else if (decoding == TD_BY_LAYOUT && id < TD_PLANE_COUNT &&
               td_plane_exists(&layout.planes[id])) {
        const td_tensor *tensor = entry->weight->tensors[id];
        td_extent extent = td_model_extent_of(entry->model, tensor);
        entry->values = as_lines(arena, td_stored_bytes(arena, entry->model, extent, tensor->bytes),
                                 td_stored_pitch(&layout.planes[id]));
    } else {
        return td_fail(err, TD_INVALID_PARAMETER,
                       "plane: it has none named '%.*s'; the route `decoding` lists its planes",
                       TD_SHOW(name));
    }
    TD_TRY(td_entry_derive(entry, entry->values, err));
    entry->dtype = TD_U8;
    entry->needs_dtype = false;
    return TD_OK;
}
