/* Produces any byte range of an output: the range maps to items, the items to reads, and what was
 * read to the pool's jobs. Nothing outside the range's own blocks is converted. */
#pragma once

#include "core/quant/decoder.h"
#include "core/source/source.h"
#include "core/view/output.h"

/* One reader's state. Its memory is a few chunks, whatever the tensor's size. */
typedef struct td_computer {
    td_pool *pool;
    td_source source;
    td_scratch stored, window;
    const td_output *output;
    td_decoder decoder;
    uint64_t wanted_end; /* how far into the output the reader will go on; a hint */
    td_scratch
        piece; /* of stored blocks, gathered ahead: only of a streamed or transposed tensor */
    uint64_t piece_first, piece_count;
} td_computer;

td_status td_compute(uint8_t *dst, td_computer *computer, const td_model *model,
                     const td_output *output, uint64_t at, size_t length, td_error *err);
/* About the most that a computer holds while it makes this output, `chunk` bytes at a time. */
uint64_t td_compute_memory(const td_output *output, size_t chunk);
void td_computer_free(td_computer *computer);
