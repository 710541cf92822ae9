/* Produces any run of a quantized weight's real values. The calling thread reads the planes, and
 * the pool decodes them. Its memory is a few MiB, whatever the weight's size. */
#pragma once

#include "core/base/scratch.h"
#include "core/model/model.h"
#include "core/pool/pool.h"
#include "core/quant/weight.h"
#include "core/source/source.h"
#include "kernels/quant/decode.h"

/* One reader's state. Zeroed means unused. */
typedef struct td_decoder {
    const td_weight *weight;
    const td_model *model;
    td_source *source;
    td_pool *pool;
    /* The area that later reads will want. A transposed plane costs a system call for each line of
     * the file, so as much of this area as fits is read at once. */
    td_area ahead;
    td_quant_input input;
    td_scratch memory[TD_PLANE_COUNT]; /* of the windows */
    td_scratch file_lines;             /* before they are transposed into a window */
} td_decoder;

/* The weight must have passed td_weight_check. Every file is read through `source`. */
td_status td_decoder_open(td_decoder *decoder, const td_weight *weight, const td_model *model,
                          td_source *source, td_pool *pool, td_error *err);
/* Values [first, first + count) in row-major order, each rounded once to the target. */
td_status td_decoder_read(uint8_t *dst, td_decoder *decoder, td_target to, uint64_t first,
                          size_t count, td_error *err);
/* About the most bytes that its windows hold. */
uint64_t td_decoder_memory(const td_weight *weight);
void td_decoder_free(td_decoder *decoder);

/* Refuses a g_idx that names a group which does not exist. Success is remembered. */
td_status td_check_group_index(const td_weight *weight, const td_model *model, td_error *err);
