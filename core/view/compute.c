#include "core/view/compute.h"

#include <stdlib.h>

#include "core/base/util.h"

enum { MAX_UNIT_BYTES = TD_MAX_BLOCK_ELEMENTS * sizeof(double), PIECE_BYTES = 32 << 20 };

/* Fills dst with whole units: items of a walk, or blocks of the storage. */
typedef td_status fill_fn(void *computer, uint8_t *dst, uint64_t first, size_t count,
                          td_error *err);

/* Fills a byte range that may begin and end inside a unit. */
static td_status fill_bytes(uint8_t *dst, td_computer *c, fill_fn *fill, size_t unit_bytes,
                            uint64_t at, size_t length, td_error *err)
{
    for (size_t taken; length; dst += taken, at += taken, length -= taken) {
        size_t skip = at % unit_bytes;
        if (skip || length < unit_bytes) {
            uint8_t unit[MAX_UNIT_BYTES];
            taken = td_min(length, unit_bytes - skip);
            TD_TRY(fill(c, unit, at / unit_bytes, 1, err));
            memcpy(dst, unit + skip, taken);
        } else {
            taken = length / unit_bytes * unit_bytes;
            TD_TRY(fill(c, dst, at / unit_bytes, length / unit_bytes, err));
        }
    }
    return TD_OK;
}

static size_t stored_block_bytes(const td_output *output)
{
    return td_dtypes[output->source].block_bytes;
}

static size_t element_bytes(const td_output *output)
{
    return td_dtypes[output->dtype].block_bytes;
}

static size_t converted_block_bytes(const td_output *output)
{
    return td_dtypes[output->source].block_elements * element_bytes(output);
}

static td_status read_blocks(void *computer, uint8_t *dst, uint64_t first, size_t count,
                             td_error *err)
{
    return td_source_read(&((td_computer *)computer)->source, dst, first, count, err);
}

/* Whether the walk goes across the storage's rows, as it does in a transposed tensor. */
static bool is_crosswise(const td_walk *walk)
{
    for (size_t i = 0; i + 1 < walk->ndim; i++)
        if (walk->axes[i].stride && walk->axes[i].stride < walk->axes[walk->ndim - 1].stride)
            return true;
    return false;
}

/* Gathers ahead, where each gathering may cost a pass over the whole tensor. */
static td_status copy_from_piece(uint8_t *dst, td_computer *c, const td_items *blocks,
                                 uint64_t first, size_t count, td_error *err)
{
    const td_output *output = c->output;
    size_t size = blocks->item_bytes;
    size_t output_size = output->dtype == output->source ? size : converted_block_bytes(output);
    uint64_t end = td_max(td_ceil_div(c->wanted_end, output_size), first + count);
    for (size_t taken; count; dst += taken * size, first += taken, count -= taken) {
        if (first - c->piece_first >= c->piece_count) {
            size_t ahead = td_min(end - first, PIECE_BYTES / size);
            c->piece_count = 0;
            TD_TRY(td_scratch_reserve(&c->piece, ahead * size, err));
            TD_TRY(
                td_walk_gather(c->piece.data, &output->selection.walk, blocks, first, ahead, err));
            c->piece_first = first;
            c->piece_count = ahead;
        }
        taken = td_min(count, c->piece_count - (first - c->piece_first));
        memcpy(dst, c->piece.data + (first - c->piece_first) * size, taken * size);
    }
    return TD_OK;
}

static td_status gather_blocks(void *computer, uint8_t *dst, uint64_t first, size_t count,
                               td_error *err)
{
    td_computer *c = computer;
    const td_walk *walk = &c->output->selection.walk;
    td_items blocks = {read_blocks, c, stored_block_bytes(c->output), &c->window};
    bool streamed = c->output->tensor->flags & TD_TENSOR_STAGED && !c->source.staged;
    if ((streamed && !td_walk_is_run(walk)) || is_crosswise(walk))
        return copy_from_piece(dst, c, &blocks, first, count, err);
    return td_walk_gather(dst, walk, &blocks, first, count, err);
}

/* Fetches on this thread, so that a slow disk holds no worker, and then converts on the pool. */
static td_status fetch_and_convert(td_computer *c, fill_fn *fetch, uint8_t *dst, uint64_t first,
                                   size_t count, td_error *err)
{
    td_conversion conversion = c->output->conversion;
    size_t in_bytes = stored_block_bytes(c->output), out_bytes = converted_block_bytes(c->output);
    size_t most = td_pool_chunk_bytes(c->pool, conversion.device) / td_max(in_bytes, out_bytes);
    for (size_t done = 0, step; done < count; done += step) {
        step = td_min(count - done, most);
        TD_TRY(td_scratch_reserve(&c->stored, step * in_bytes, err));
        TD_TRY(fetch(c, c->stored.data, first + done, step, err));
        td_pool_convert(c->pool, conversion, dst + done * out_bytes, c->stored.data, step);
    }
    return TD_OK;
}

static td_status gather_and_convert(void *computer, uint8_t *dst, uint64_t first, size_t count,
                                    td_error *err)
{
    return fetch_and_convert(computer, gather_blocks, dst, first, count, err);
}

static td_status read_and_convert(void *computer, uint8_t *dst, uint64_t first, size_t count,
                                  td_error *err)
{
    return fetch_and_convert(computer, read_blocks, dst, first, count, err);
}

static td_status read_elements(void *computer, uint8_t *dst, uint64_t first, size_t count,
                               td_error *err)
{
    td_computer *c = computer;
    size_t size = element_bytes(c->output);
    return fill_bytes(dst, c, read_and_convert, converted_block_bytes(c->output), first * size,
                      count * size, err);
}

/* For a selection that cuts blocks, the order is reversed: convert, then gather. */
static td_status convert_and_gather(void *computer, uint8_t *dst, uint64_t first, size_t count,
                                    td_error *err)
{
    td_computer *c = computer;
    td_items elements = {read_elements, c, element_bytes(c->output), &c->window};
    return td_walk_gather(dst, &c->output->selection.walk, &elements, first, count, err);
}

static td_status read_decoded(void *computer, uint8_t *dst, uint64_t first, size_t count,
                              td_error *err)
{
    td_computer *c = computer;
    return td_decoder_read(dst, &c->decoder, td_target_of(c->output->dtype), first, count, err);
}

static td_status decode_and_gather(void *computer, uint8_t *dst, uint64_t first, size_t count,
                                   td_error *err)
{
    td_computer *c = computer;
    td_items elements = {read_decoded, c, element_bytes(c->output), &c->window};
    return td_walk_gather(dst, &c->output->selection.walk, &elements, first, count, err);
}

/* The rows and columns of a weight that a walk's items [first, last] reach before it turns back. */
static td_area reach_of(const td_walk *walk, uint64_t columns, uint64_t first, uint64_t last)
{
    uint64_t each = 1, width = 1;
    for (size_t i = 0; i < walk->ndim; i++) {
        each *= walk->axes[i].count;
        if (walk->axes[i].stride % columns)
            width += (walk->axes[i].count - 1) * walk->axes[i].stride;
    }
    size_t start = first / each;
    while (start < last / each && walk->starts[start] <= walk->starts[start + 1])
        start++;
    uint64_t end = walk->starts[start], left = end % columns;
    uint64_t item = start == last / each ? last % each : each - 1;
    for (size_t i = walk->ndim; i-- > 0; item /= walk->axes[i].count)
        end += item % walk->axes[i].count * walk->axes[i].stride;
    bool is_narrow = left + width <= columns;
    return (td_area){0, end / columns + 1, is_narrow ? left : 0,
                     is_narrow ? left + width : columns};
}

static td_status decode(uint8_t *dst, td_computer *c, const td_model *model,
                        const td_output *output, uint64_t at, size_t length, td_error *err)
{
    const td_weight *weight = td_weight_behind(output->tensor);
    c->output = output;
    size_t size = element_bytes(c->output);
    TD_TRY(td_decoder_open(&c->decoder, weight, model, &c->source, c->pool, err));
    c->decoder.ahead = reach_of(&c->output->selection.walk, weight->layout.columns, at / size,
                                (td_max(c->wanted_end, at + length) - 1) / size);
    return fill_bytes(dst, c, decode_and_gather, size, at, length, err);
}

static td_status fill_output(uint8_t *dst, td_computer *computer, uint64_t at, size_t length,
                             td_error *err)
{
    const td_output *output = computer->output;
    if (output->dtype == output->source)
        return fill_bytes(dst, computer, gather_blocks, stored_block_bytes(output), at, length,
                          err);
    if (output->cuts_blocks)
        return fill_bytes(dst, computer, convert_and_gather, element_bytes(output), at, length,
                          err);
    return fill_bytes(dst, computer, gather_and_convert, converted_block_bytes(output), at, length,
                      err);
}

td_status td_compute(uint8_t *dst, td_computer *computer, const td_model *model,
                     const td_output *output, uint64_t at, size_t length, td_error *err)
{
    if (td_tensor_is_decoded(output->tensor))
        return decode(dst, computer, model, output, at, length, err);
    const td_file *file = td_model_file_of(model, output->tensor);
    TD_TRY(td_source_open_tensor(&computer->source, file, output->tensor, err));
    if (computer->output != output)
        computer->piece_count = 0;
    computer->output = output;
    return fill_output(dst, computer, at, length, err);
}

uint64_t td_compute_memory(const td_output *output, size_t chunk)
{
    const td_walk *walk = &output->selection.walk;
    uint64_t window = td_walk_is_run(walk) && !output->cuts_blocks ? 0 : TD_WINDOW_BYTES;
    if (td_tensor_is_decoded(output->tensor))
        return window + td_decoder_memory(td_weight_behind(output->tensor));
    uint64_t in = stored_block_bytes(output);
    uint64_t out = output->dtype == output->source ? in : converted_block_bytes(output);
    bool ahead = is_crosswise(walk) || (output->tensor->flags & TD_TENSOR_STAGED && window);
    return window + (ahead ? td_min(output->bytes / out, PIECE_BYTES / in) * in : 0) +
           (output->dtype == output->source ? 0 : chunk / out * in);
}

void td_computer_free(td_computer *computer)
{
    td_source_close(&computer->source);
    td_decoder_free(&computer->decoder);
    free(computer->stored.data);
    free(computer->window.data);
    free(computer->piece.data);
}
