/* A module is a layer: the tensors whose names differ only in an ending such as ".weight" or
 * ".lora_up.weight". A table is sorted by name, so they lie side by side. */
#pragma once

#include "core/formats/table.h"

typedef struct td_module {
    td_text name;     /* without the ending */
    size_t tensors;   /* how many it has */
    const char *form; /* of a delta: "LoRA", "LoHa", "LoKr" or "diff"; else NULL */
    /* The matrix that it holds or patches, with a kernel folded into `in`. 0 is unknown: packed
     * weights hide a side or two, and a tensor of the wrong rank tells nothing. */
    uint64_t out, in;
    uint64_t elements; /* of a matrix that is stored flat, or 0 */
    uint64_t length;   /* of a weight that has one axis, or 0 */
    uint64_t bias_length;
    uint64_t rank;           /* of a LoRA, or 0 */
    const td_tensor *weight; /* if it is stored plainly; else NULL */
} td_module;

/* What a tensor is to its module, as far as a merge can use it. */
typedef enum td_ending {
    TD_ENDING_OTHER,
    TD_ENDING_WEIGHT, /* or no ending that we know */
    TD_ENDING_BIAS,
    TD_ENDING_DOWN,
    TD_ENDING_UP,
    TD_ENDING_MID,
    TD_ENDING_EMBEDDING_DOWN,
    TD_ENDING_EMBEDDING_UP,
    TD_ENDING_ALPHA,
    TD_ENDING_UP_BIAS,
    TD_ENDING_MAGNITUDE,  /* PEFT's DoRA */
    TD_ENDING_DORA_SCALE, /* LyCORIS's, whose shape gives the axis */
    TD_ENDING_DIFF,
    TD_ENDING_DIFF_BIAS,
    TD_ENDING_COUNT
} td_ending;

/* Also gives the name of the tensor's module. */
td_ending td_ending_of(td_text *name, const td_tensor *tensor);

/* Reads the module that starts at `first`, which is before `end`. */
void td_module_read(td_module *module, const td_tensor *first, const td_tensor *end);

/* Without the prefixes that trainers and bundles put before a model's own names. */
td_text td_strip_wrappers(td_text name);

/* Appends " [out,in]", with '?' for a side that is unknown; nothing if both are. */
void td_append_matrix(td_buffer *text, uint64_t out, uint64_t in);
