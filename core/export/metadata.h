/* The metadata of an export: the model's own as strings, without the keys that are no longer
 * true. */
#pragma once

#include "core/formats/meta.h"
#include "core/model/model.h"

enum {
    TD_CHANGED_FILE = 1 << 0,  /* true of every export */
    TD_CHANGED_DATA = 1 << 1,  /* the tensors' bytes, end to end, are not the source's */
    TD_CHANGED_TYPES = 1 << 2, /* so whatever was quantized no longer is */
    TD_CHANGED_NAMES = 1 << 3, /* from a GGUF's to those of transformers */
};

/* A new object of strings, made from all of the model's metadata. NULL when out of memory. */
json_t *td_export_metadata(const td_meta *meta, const td_model *model, unsigned changes);
