/* A quantized weight of a model: its layout, and the tensors that hold its planes. */
#pragma once

#include "core/formats/table.h"
#include "kernels/quant/layout.h"

enum {
    TD_TENSOR_DECODED = 1 << 7, /* beside the TD_TENSOR_* flags that importers set */
    TD_MAX_COMPANIONS = 6,
};

typedef enum td_index_state {
    TD_INDEX_UNREAD,
    TD_INDEX_IN_ORDER,
    TD_INDEX_SHUFFLED
} td_index_state;

typedef struct td_weight {
    td_tensor_extra extra; /* of `tensor`; first, so that one leads to the other */
    td_tensor tensor;      /* the decoded one */
    const char *scheme;
    const char *refusal; /* why it cannot be decoded. If set, only the codes' tensor is too */

    td_quant_layout layout;
    const td_tensor *tensors[TD_PLANE_COUNT]; /* NULL where the scheme has no such plane */
    _Atomic(td_index_state) index_state;      /* what td_check_group_index found */

    /* Every tensor but the codes that decoding uses up, whether or not it is a plane. */
    const td_tensor *companions[TD_MAX_COMPANIONS];
    size_t companion_count;
} td_weight;

static inline const td_weight *td_weight_behind(const td_tensor *decoded)
{
    return (const td_weight *)decoded->extra;
}
