/* One module of an adapter as arrays, in the one form that every trainer's spelling comes to. */
#pragma once

#include "core/fit/sites.h"
#include "core/form/adapter.h"

typedef struct td_delta {
    td_module module;
    const td_tensor *tensors[TD_ENDING_COUNT];

    /* Each may be NULL. All have the outputs on their first axis, but for these two: [out, rank]
     * and [rank, in...], each after one more axis for a stack. */
    const td_array *up, *down;
    const td_array *magnitudes, *difference, *bias;
    bool is_stack;
    bool scales_inputs; /* the magnitudes are of the second axis */
    float scale, bias_scale;
} td_delta;

/* Takes the tensors of one module, from `first` on, and refuses a set that makes no known form. */
td_status td_delta_read(td_delta *delta, const td_tensor *first, const td_tensor *end,
                        td_error *err);
/* Makes the arrays and the scales. The reader is for an alpha that is stored as a tensor. */
td_status td_delta_load(td_delta *delta, const td_context *context, const td_adapter *adapter,
                        const td_attachment *found, td_reader *reader, td_error *err);

/* A tensor of the adapter, which must hold numbers. */
td_status td_adapter_values(const td_array **values, td_arena *arena, const td_adapter *adapter,
                            const td_tensor *tensor, td_error *err);
/* An F32 array of two or three axes, with the last two exchanged. */
const td_array *td_swap_last_axes(td_arena *arena, const td_array *input);
