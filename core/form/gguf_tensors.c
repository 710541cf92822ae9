/* A GGUF's tensors as transformers saves them. */
#include "core/form/gguf.h"

/* Rotary embeddings turn pairs of a head's rows. transformers pairs row j with row j + D/2, and
 * llama.cpp's converter moves each pair together. For D = 8:
 *
 *   transformers   | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 |
 *   llama.cpp      | 0 | 4 | 1 | 5 | 2 | 6 | 3 | 7 |
 */
const td_array *td_gguf_permute(td_arena *arena, const td_array *input, uint64_t head_size,
                                bool to_gguf)
{
    if (!input || !input->bytes)
        return input;
    uint64_t row = input->bytes / td_dtypes[input->dtype].block_bytes / input->shape[0];
    uint64_t outer = to_gguf ? head_size / 2 : 2;
    uint64_t counts[] = {input->shape[0] / head_size, outer, head_size / outer, row};
    uint64_t strides[] = {head_size * row, row, outer * row, 1};
    td_walk walk;
    if (!td_walk_init(&walk, counts, strides, TD_COUNT(counts), arena))
        return NULL;
    td_walk_simplify(&walk);
    return td_gather(arena, input, &walk, input->shape, input->ndim);
}
