/* Each matrix of a stack, transposed. The rows that are about to be read are a band of the input's
 * columns, which is loaded once and then transposed a read at a time:
 *
 *       input                 output
 *     . a b . .             . . .
 *     . c d . .             a c e
 *     . e f . .             b d f
 *                           . . .
 *                           . . .                                                                */
#include "core/array/weights.h"
#include "core/base/util.h"

enum { BAND_VALUES = 2 << 20, STEP_VALUES = 128 * 1024, LINE_VALUES = 16 };
enum { BAND_BUFFER, STEP_BUFFER, BUFFER_COUNT };

/* The part of the output that BAND_BUFFER holds. Rows count through the whole stack. */
typedef struct band {
    uint64_t row, height, column, width;
    size_t pitch; /* values from one of the input's rows to the next */
} band;

static uint64_t row_length(const td_array *array)
{
    return array->shape[array->ndim - 1];
}

/* An odd number of cache lines, so that a column does not fall into a few sets of the cache. */
static size_t pitch_for(uint64_t height)
{
    return height < 4 * LINE_VALUES ? height : (td_ceil_div(height, LINE_VALUES) | 1) * LINE_VALUES;
}

/* As much as will be wanted from the element `first` on, if that fits and is in one matrix. */
static band choose_band(const td_array *array, uint64_t first, size_t count, td_reach reach)
{
    uint64_t length = row_length(array), matrix_rows = array->shape[array->ndim - 2];
    uint64_t column = first % length, left = 0, right = length;
    band b = {.row = first / length};
    b.height = td_min(td_ceil_div(reach.end, length) - b.row, matrix_rows - b.row % matrix_rows);
    if (reach.left <= column && column + count <= reach.right) {
        left = reach.left;
        right = reach.right;
    }
    if (b.height == 1 || right - left > BAND_VALUES)
        return (band){b.row, 1, column,
                      td_min(td_min(right - column, reach.end - first), BAND_VALUES), 1};
    b.column = left;
    b.width = right - left;
    b.height = td_min(b.height, BAND_VALUES / b.width);
    b.pitch = b.height == matrix_rows && b.height % 128 ? b.height : pitch_for(b.height);
    return b;
}

static td_status load_band(td_node *node, band b, uint64_t end, td_error *err)
{
    uint64_t length = row_length(node->array), line = row_length(node->array->inputs[0]);
    uint64_t left = b.row % line, start = (b.row / line * length + b.column) * line + left;
    td_reach reach = {start + (b.width - 1) * line + b.height, left, left + b.height,
                      .returns = end / length > b.row + b.height && left + b.height < line};
    td_scratch *buffer = &node->buffers[BAND_BUFFER];
    *(band *)node->state = (band){0}; /* it stays empty if anything fails */
    TD_TRY(td_scratch_reserve(buffer, b.width * b.pitch * sizeof(float), err));
    if (b.pitch == line && b.height == line)
        TD_TRY(td_node_read(buffer->data, &node->inputs[0], start, b.width * line, reach, err));
    else
        for (uint64_t i = 0; i < b.width; i++)
            TD_TRY(td_node_read(buffer->data + i * b.pitch * sizeof(float), &node->inputs[0],
                                start + i * line, b.height, reach, err));
    *(band *)node->state = b;
    return TD_OK;
}

static td_status read_transposed(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                                 td_reach reach, td_error *err)
{
    const td_kernels *kernels = td_pool_kernels(node->reader->engine->pool);
    const band *b = node->state;
    td_scratch *buffer = &node->buffers[STEP_BUFFER];
    td_target to = td_target_of(node->array->dtype);
    uint64_t length = row_length(node->array);
    for (size_t step; count; dst += step * TD_TARGET_BYTES(to), first += step, count -= step) {
        uint64_t row = first / length, column = first % length;
        if (row - b->row >= b->height || column - b->column >= b->width)
            TD_TRY(load_band(node, choose_band(node->array, first, count, reach), reach.end, err));

        /* Some whole rows, or else a part of one. */
        size_t most = td_min(count, STEP_VALUES);
        size_t width = td_min(most, b->column + b->width - column);
        size_t height = width == length ? td_min(most / width, b->row + b->height - row) : 1;
        step = width * height;
        size_t at = (column - b->column) * b->pitch + (row - b->row);
        TD_TRY(td_scratch_reserve(buffer, step * sizeof(float), err));
        kernels->quant.transpose(buffer->data, width * sizeof(float),
                                 node->buffers[BAND_BUFFER].data + at * sizeof(float),
                                 b->pitch * sizeof(float), width, height);
        kernels->convert[TD_F32][to](dst, buffer->data, step);
    }
    return TD_OK;
}

static void add_cost(td_cost *cost, const td_array *array)
{
    uint64_t matrix = row_length(array) * array->shape[array->ndim - 2];
    size_t band_bytes = td_min(matrix, BAND_VALUES) * sizeof(float);
    cost->memory = td_cost_memory(cost, band_bytes) + band_bytes + band_bytes / 4 +
                   td_min(matrix, STEP_VALUES) * sizeof(float);
    cost->memory += matrix > BAND_VALUES ? td_min(matrix, TD_KEPT_BYTES) : 0;
    cost->per_byte = 0;
}

const td_array *td_transpose(td_arena *arena, const td_array *input)
{
    static const td_array_ops ops = {"transpose",
                                     sizeof(band),
                                     BUFFER_COUNT,
                                     read_transposed,
                                     td_array_hash_converter,
                                     add_cost,
                                     .with_dtype = td_array_retyped};
    uint64_t *shape =
        input ? td_arena_copy(arena, input->shape, input->ndim * sizeof *shape) : NULL;
    if (!shape)
        return NULL;
    shape[input->ndim - 2] = input->shape[input->ndim - 1];
    shape[input->ndim - 1] = input->shape[input->ndim - 2];
    return td_array_new(arena, sizeof(td_array),
                        (td_array){&ops, TD_F32, input->ndim, 1, shape, &input, 0});
}
