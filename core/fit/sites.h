/* A site is one of a base's modules. Here a delta's module finds the sites that it patches, by name
 * and shape, both for a verdict and for a merge. */
#pragma once

#include "core/arch/module.h"
#include "core/arch/spelling.h"

/* What becomes of one of the delta's modules, best first. */
typedef enum td_outcome {
    TD_MATCHED,
    TD_MATCHED_BY_NAME, /* and neither side of the shape can be compared */
    TD_WIDENS_INPUT,    /* it gives the first layer more channels, as control LoRAs do */
    TD_WRONG_SHAPE,
    TD_ABSENT,
    TD_SKIPPED, /* it is for a text encoder that the base lacks */
    TD_OUTCOME_COUNT
} td_outcome;

typedef struct td_site {
    td_text key; /* translated */
    td_component component;
    td_spelling spelling;
    td_module module;
} td_site;

typedef struct td_sites {
    const char *family;   /* whose spellings are translated; or NULL */
    bool may_be_reshaped; /* by a converter to GGUF */

    bool has_component[TD_COMPONENT_COUNT];
    uint64_t clip_layers[TD_COMPONENT_COUNT];
    bool has_conv1d;
    size_t expert_searches; /* so far */
    td_buffer sites, key, overlaps;
    td_arena arena;
} td_sites;

/* The rows that a delta's module and one site have in common. */
typedef struct td_overlap {
    const td_site *site;
    uint64_t rows; /* 0 if that is all of both */
    uint64_t site_row, delta_row, expert;
} td_overlap;

typedef struct td_attachment {
    td_outcome outcome;
    td_module weight; /* what the base has, unless it has nothing */
    td_spelling spelling;
    const td_overlap *overlaps; /* until the next call */
    size_t overlap_count;
    bool is_transposed;    /* the base holds [in, out] */
    uint64_t experts;      /* whose factors the module holds side by side; or 0 */
    const char *parameter; /* of the experts, such as "down_proj" */
    const char *doubt;     /* why the overlaps may be wrong although the shapes fit; or NULL */
} td_attachment;

/* Starts from sites that are zeroed but for their first two fields. The tensors are sorted by name,
 * and must outlive the sites. Those must be freed even if this fails. */
td_status td_sites_index(td_sites *sites, const td_tensor *tensors, size_t count, td_error *err);
void td_sites_free(td_sites *sites);

/* Fails only when out of memory. */
td_status td_attach(td_attachment *found, td_sites *sites, const td_module *patch, td_error *err);
