/* bitsandbytes. A 4-bit weight is one long row, cut into blocks with no regard to its shape. */
#include "core/base/util.h"
#include "core/quant/keys.h"
#include "core/quant/layer.h"

static td_status require_map(td_layer *layer, td_plane_id id, const char *ending, unsigned entries,
                             td_error *err)
{
    const td_tensor *map;
    TD_TRY(td_layer_require(&map, layer, ending, err));
    TD_TRY(td_expect(map, TD_F32, 1, err));
    if (td_tensor_elements(map) != entries)
        return td_refuse(err, "'%.200s' does not have %u entries", map->name, entries);
    layer->weight.tensors[id] = map;
    layer->weight.layout.planes[id] = td_map_plane(entries);
    return TD_OK;
}

static td_status read_shape(td_layer *layer, const json_t *shape, td_error *err)
{
    uint64_t elements = 1;
    layer->ndim = json_array_size(shape);
    bool is_valid = layer->ndim && layer->ndim <= TD_MAX_RANK;
    for (size_t axis = 0; is_valid && axis < layer->ndim; axis++) {
        json_int_t size = json_integer_value(json_array_get(shape, axis));
        layer->shape[axis] = (uint64_t)size;
        is_valid = size > 0 && td_mul_size(&elements, elements, (uint64_t)size);
    }
    if (!is_valid || elements > TD_MAX_ELEMENTS)
        return td_refuse(err, "'%.200s' gives no usable shape", layer->clue->name);
    layer->weight.layout.rows = layer->weight.layout.matrix_rows = 1;
    layer->weight.layout.columns = elements;
    return TD_OK;
}

static td_status describe_nested(td_layer *layer, const json_t *state, td_error *err)
{
    td_weight *weight = &layer->weight;
    const json_t *offset = json_object_get(state, "nested_offset");
    int64_t blocks = td_quant_number(state, "nested_blocksize");
    uint64_t span;
    if (!json_is_number(offset) || blocks < 1 ||
        !td_mul_size(&span, weight->layout.scales.column_span, (uint64_t)blocks))
        return td_refuse(err, "'%.200s' lacks nested_offset or nested_blocksize",
                         layer->clue->name);
    const td_tensor *outer;
    TD_TRY(require_map(layer, TD_PLANE_SCALE_MAP, ".nested_quant_map", 256, err));
    TD_TRY(td_layer_require(&outer, layer, ".nested_absmax", err));
    td_set_plane(weight, TD_PLANE_OUTER, outer, 1, span);
    weight->layout.constant = (float)json_number_value(offset);
    return td_expect_float(outer, err);
}

static td_status describe_by_state(td_layer *layer, json_t *state, td_error *err)
{
    static const char keys[] =
        "quant_type blocksize dtype shape nested_blocksize nested_dtype nested_offset";
    TD_TRY(td_check_keys(state, keys, "bitsandbytes", err));
    td_weight *weight = &layer->weight;
    int64_t block = td_quant_number(state, "blocksize");
    if (block < 1)
        return td_refuse(err, "'%.200s' gives no blocksize", layer->clue->name);
    TD_TRY(read_shape(layer, json_object_get(state, "shape"), err));
    /* Repacked for a CPU or a Gaudi, it has the same bytes in another order and shape. */
    const td_tensor *stored = layer->stored, *scales;
    if (!stored->ndim || stored->shape[0] != td_tensor_elements(stored) ||
        td_dtypes[stored->dtype].block_elements != 1)
        return td_refuse(err, "it is not the single column that bitsandbytes saves");

    TD_TRY(require_map(layer, TD_PLANE_CODE_MAP, ".quant_map", 16, err));
    TD_TRY(td_layer_require(&scales, layer, ".absmax", err));
    weight->scheme =
        td_ends_with(layer->clue->name, "nf4") ? "bitsandbytes-nf4" : "bitsandbytes-fp4";
    td_set_fields(weight, TD_PLANE_CODES, stored, 4, 1);
    weight->layout.codes.packing = TD_PACK_HIGH_FIRST;
    td_set_plane(weight, TD_PLANE_SCALES, scales, 1, (uint64_t)block);
    return scales->dtype == TD_U8 ? describe_nested(layer, state, err)
                                  : td_expect_float(scales, err);
}

td_status td_describe_bitsandbytes_4bit(td_layer *layer, td_error *err)
{
    json_t *state;
    TD_TRY(td_layer_read_json(&state, layer, td_layer_apply(layer, layer->clue), err));
    td_status status = describe_by_state(layer, state, err);
    json_decref(state);
    return status;
}

td_status td_describe_bitsandbytes_8bit(td_layer *layer, td_error *err)
{
    td_weight *weight = &layer->weight;
    const td_tensor *stored = layer->stored, *format = td_layer_optional(layer, "weight_format");
    uint8_t tiling = 0;
    TD_TRY(td_expect(stored, TD_I8, 2, err));
    TD_TRY(td_expect_float(layer->clue, err));
    if (format)
        TD_TRY(td_layer_read(&tiling, sizeof tiling, layer, format, err));
    if (tiling)
        return td_refuse(err, "its weight_format says that it is tiled for a GPU");

    weight->scheme = "bitsandbytes-int8";
    td_set_plane(weight, TD_PLANE_CODES, stored, 1, 1);
    td_set_plane(weight, TD_PLANE_SCALES, td_layer_apply(layer, layer->clue), 1, TD_WHOLE);
    weight->layout.last_step = TD_LAST_DIVIDE;
    weight->layout.constant = 127;
    return td_layer_shape(layer, stored->ndim - 1u, stored->shape[stored->ndim - 1], err);
}
