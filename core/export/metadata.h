/* The metadata of an export: the model's own as strings, less what would be false of the result. */
#pragma once

#include "core/formats/meta.h"
#include "core/model/model.h"

enum {
    TD_CHANGED_FILE = 1 << 0,  /* true of every export */
    TD_CHANGED_DATA = 1 << 1,  /* the tensors' bytes, end to end, are not the source's */
    TD_CHANGED_TYPES = 1 << 2, /* so whatever was quantized no longer is */
};

/* *strings is a new object, to be released even after a failure. */
td_status td_export_metadata(json_t **strings, const td_model *model, unsigned changes,
                             td_error *err);
