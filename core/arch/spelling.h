/* One module has many names: a trainer's or a bundle's, with dots or underscores, as diffusers or
 * as the model's authors wrote it. A key is a name in a form that can be compared. */
#pragma once

#include "core/base/text.h"

typedef enum td_component {
    TD_MAIN_MODEL, /* the denoiser, or the language model */
    TD_CLIP,
    TD_SECOND_CLIP, /* the larger one, of SDXL and SD3 */
    TD_T5,
    TD_OTHER_TEXT_ENCODER,
    TD_COMPONENT_COUNT
} td_component;

/* Which part of the matrix named by its key a module holds. */
typedef enum td_share {
    TD_ALL_ROWS,
    TD_THIRD_OF_ROWS, /* q, k or v of a fused projection */
    TD_SOME_ROWS,
} td_share;

/* The order of those parts. */
typedef enum td_place {
    TD_PLACE_Q,
    TD_PLACE_K,
    TD_PLACE_V,
    TD_PLACE_MLP,
    TD_PLACE_UNKNOWN
} td_place;

/* How a module's rows lie among those of the matrix that its key names. */
typedef struct td_spelling {
    td_share share;
    td_place place;
    bool swaps_halves;    /* if they are a shift and a scale, diffusers has the scale first */
    bool has_metas_order; /* of the rows of q and k, which transformers changes */
} td_spelling;

/* Sets `key` to the name without its wrappers, and with '_' for '.'. Dots cannot be put back. */
td_component td_flatten(td_buffer *key, td_text name);

/* Turns a key into the one that the family's original code would have. `family` may be NULL. */
td_spelling td_translate(td_buffer *key, td_component component, const char *family);
