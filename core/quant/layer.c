#include "core/quant/layer.h"

#include <assert.h>
#include <strings.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/json/parse.h"
#include "kernels/kernels.h"

enum { MAX_ENDING_BYTES = 64, MAX_JSON_BYTES = 4096 };

const td_tensor *td_tensor_named(const td_model *model, td_text stem, const char *ending)
{
    char name[TD_MAX_NAME_BYTES + MAX_ENDING_BYTES];
    size_t length = strlen(ending);
    if (stem.length + length > sizeof name)
        return NULL;
    memcpy(name, stem.data, stem.length);
    memcpy(name + stem.length, ending, length);
    return td_model_tensor(model, (td_text){name, stem.length + length});
}

const td_tensor *td_layer_apply(td_layer *layer, const td_tensor *companion)
{
    td_weight *weight = &layer->weight;
    for (size_t i = 0; i < weight->companion_count; i++)
        if (weight->companions[i] == companion)
            return companion;
    assert(!companion || weight->companion_count < TD_MAX_COMPANIONS);
    if (companion)
        weight->companions[weight->companion_count++] = companion;
    return companion;
}

const td_tensor *td_layer_optional(td_layer *layer, const char *ending)
{
    return td_layer_apply(layer, td_tensor_named(layer->model, layer->stem, ending));
}

td_status td_layer_require(const td_tensor **tensor, td_layer *layer, const char *ending,
                           td_error *err)
{
    *tensor = td_layer_optional(layer, ending);
    return *tensor ? TD_OK
                   : td_refuse(err, "'%.*s%s' is not in this model", TD_SHOW(layer->stem), ending);
}

static td_status expect_extent(const td_tensor *tensor, td_error *err)
{
    if (td_tensor_is_extent(tensor) && !(tensor->flags & TD_TENSOR_PACKED))
        return TD_OK;
    return td_refuse(err, "'%.200s' is stored compressed, strided, big-endian or in pieces",
                     tensor->name);
}

td_status td_layer_read(void *dst, size_t room, td_layer *layer, const td_tensor *tensor,
                        td_error *err)
{
    const td_file *file = td_model_file_of(layer->model, tensor);
    TD_TRY(expect_extent(tensor, err));
    if (tensor->bytes > room)
        return td_refuse(err, "'%.200s' has %" PRIu64 " bytes, where at most %zu belong",
                         tensor->name, tensor->bytes, room);
    return td_open_files_read(dst, layer->files, file, tensor->offset, tensor->bytes, err);
}

td_status td_layer_read_json(json_t **object, td_layer *layer, const td_tensor *tensor,
                             td_error *err)
{
    char text[MAX_JSON_BYTES];
    TD_TRY(td_layer_read(text, sizeof text, layer, tensor, err));
    TD_TRY(
        td_json_parse(object, NULL, (td_text){text, tensor->bytes}, 0, TD_JSON_SMALL_BUDGET, err));
    return *object ? TD_OK : td_refuse(err, "'%.200s' does not hold JSON", tensor->name);
}

bool td_method_is(const td_layer *layer, const char *method)
{
    return layer->config->method && strcasecmp(layer->config->method, method) == 0;
}

td_status td_refuse_method(const td_layer *layer, const char *needed, td_error *err)
{
    if (layer->config->method)
        return td_refuse(err,
                         "its quant_method is '%.60s', and tensord knows such tensors only from %s",
                         layer->config->method, needed);
    return td_refuse(err,
                     "such tensors have several layouts, and no config.json beside the model says "
                     "that this is %s",
                     needed);
}

json_t *td_layer_entry(const json_t *object, td_text stem)
{
    char key[TD_MAX_NAME_BYTES + 1];
    snprintf(key, sizeof key, "%.*s", (int)stem.length - (stem.length > 0), stem.data);
    return json_object_get(object, key);
}

td_status td_expect(const td_tensor *tensor, td_dtype dtype, size_t min_ndim, td_error *err)
{
    if (tensor->dtype != dtype)
        return td_refuse(err, "'%.200s' is %s, where %s belongs", tensor->name,
                         td_tensor_dtype_name(tensor), td_dtypes[dtype].name);
    if (tensor->ndim < min_ndim)
        return td_refuse(err, "'%.200s' has fewer than %zu axes", tensor->name, min_ndim);
    return TD_OK;
}

td_status td_expect_float(const td_tensor *tensor, td_error *err)
{
    if (tensor->dtype == TD_F32 || tensor->dtype == TD_F16 || tensor->dtype == TD_BF16)
        return TD_OK;
    return td_refuse(err, "'%.200s' is %s, where F32, F16 or BF16 belongs", tensor->name,
                     td_tensor_dtype_name(tensor));
}

td_status td_layer_shape(td_layer *layer, size_t axes, uint64_t columns, td_error *err)
{
    td_quant_layout *layout = &layer->weight.layout;
    memcpy(layer->shape, layer->stored->shape, axes * sizeof *layer->shape);
    layer->shape[axes] = layout->columns = columns;
    layer->ndim = axes + 1;
    layout->matrix_rows = axes ? td_max(layer->shape[axes - 1], 1) : 1;
    layout->rows = 1;
    uint64_t reach = td_max(columns, 1);
    for (size_t axis = 0; axis < axes; axis++) {
        layout->rows *= layer->shape[axis];
        if (!td_mul_size(&reach, reach, td_max(layer->shape[axis], 1)))
            reach = INT64_MAX;
    }
    return reach <= TD_MAX_ELEMENTS ? TD_OK : td_refuse(err, "its shape is impossibly large");
}

void td_set_plane(td_weight *weight, td_plane_id id, const td_tensor *tensor, uint64_t row_span,
                  uint64_t column_span)
{
    weight->tensors[id] = tensor;
    weight->layout.planes[id] = (td_plane){.row_span = row_span,
                                           .column_span = column_span,
                                           .dtype = tensor->dtype,
                                           .bits = 8 * td_dtypes[tensor->dtype].block_bytes};
}

void td_set_fields(td_weight *weight, td_plane_id id, const td_tensor *tensor, unsigned bits,
                   uint64_t column_span)
{
    weight->tensors[id] = tensor;
    weight->layout.planes[id] = (td_plane){.row_span = 1, .column_span = column_span, .bits = bits};
}

/* Whether the tensor's last axis has `length` elements. Comparing total sizes alone would accept a
 * transposed tensor. For codes, the product of the last few axes may be the length instead. */
static bool has_lines_of(const td_tensor *tensor, uint64_t length, bool is_codes)
{
    uint64_t elements = 1;
    for (size_t axis = tensor->ndim; axis-- > 0 && (is_codes || axis + 1 == tensor->ndim);)
        if ((elements *= tensor->shape[axis]) == length)
            return true;
    return tensor->ndim < 2 && length == 1;
}

static td_status refuse_shape(const td_layer *layer, const td_tensor *tensor, uint64_t lines,
                              uint64_t length, td_error *err)
{
    td_buffer found = {0}, weight = {0};
    td_append_shape(&found, tensor->shape, tensor->ndim);
    td_append_shape(&weight, layer->shape, layer->ndim);
    td_status status = found.failed || weight.failed
                           ? td_fail_memory(err)
                           : td_refuse(err,
                                       "'%.200s' has shape %.100s, where a weight of %.100s with "
                                       "these settings needs [%" PRIu64 ",%" PRIu64 "]",
                                       tensor->name, found.data, weight.data, lines, length);
    td_buffer_free(&found);
    td_buffer_free(&weight);
    return status;
}

static td_status fit_plane(td_layer *layer, td_plane_id id, td_error *err)
{
    td_quant_layout *layout = &layer->weight.layout;
    td_plane *plane = &layout->planes[id];
    const td_tensor *tensor = layer->weight.tensors[id];
    TD_TRY(expect_extent(tensor, err));
    if (!layout->rows || !layout->columns) /* of an empty weight, only a g_idx is ever read */
        return id == TD_PLANE_GROUP_INDEX ? td_refuse(err, "it is empty, and has a g_idx") : TD_OK;

    uint64_t down = td_cell_of_row(layout, plane, layout->rows - 1) + 1;
    uint64_t across = td_ceil_div(layout->columns, plane->column_span);
    uint64_t lines = plane->transposed ? across : down, cells = plane->transposed ? down : across;
    uint64_t unit = td_dtypes[tensor->dtype].block_bytes;
    uint64_t length = td_ceil_div(td_bit_of_cell(plane, cells - 1) + plane->bits, 8 * unit);
    if (plane->words_transposed) {
        uint64_t words = length;
        length = lines;
        lines = words;
    } else if (plane->packing == TD_PACK_TILES) {
        lines = td_ceil_div(lines, TD_TILE_LINES) * TD_TILE_LINES;
        length = td_ceil_div(length, TD_TILE_CELLS) * TD_TILE_CELLS;
    }
    plane->line_bytes = length * unit;

    uint64_t bytes;
    if (td_mul_size(&bytes, lines, plane->line_bytes) && bytes == tensor->bytes &&
        has_lines_of(tensor, length * td_dtypes[tensor->dtype].block_elements,
                     id == TD_PLANE_CODES))
        return TD_OK;
    return refuse_shape(layer, tensor, lines, length, err);
}

td_status td_layer_fit(td_layer *layer, td_error *err)
{
    td_weight *w = &layer->weight;
    for (td_plane_id id = 0; id < TD_PLANE_CODE_MAP; id++) /* a map may have any shape */
        if (w->tensors[id])
            TD_TRY(fit_plane(layer, id, err));
    for (size_t i = 0; i < w->companion_count; i++)
        TD_TRY(expect_extent(w->companions[i], err));
    if (w->tensors[TD_PLANE_GROUP_INDEX] && td_groups_in_row(&w->layout) > TD_MAX_INDEXED_GROUPS)
        return td_refuse(err, "it has a g_idx and more than %d groups in a row",
                         TD_MAX_INDEXED_GROUPS);
    return TD_OK;
}
