/* The header of a NumPy array: a magic number, a version, a length, then a Python dict literal. */
#pragma once

#include "core/base/text.h"

/* Enough of the start of a file to tell the length of its header. */
enum { TD_NPY_PREFIX_BYTES = 12 };

typedef struct td_npy_header {
    uint32_t version;
    size_t text_start, data_start;
    char descr[64]; /* such as "<f4"; "structured" for a list of fields */
    bool fortran_order;
    size_t ndim;
    uint64_t shape[TD_MAX_RANK];
} td_npy_header;

bool td_is_npy(td_text head);
/* Fills the version and both starts. */
td_status td_npy_read_prefix(td_npy_header *header, td_text prefix, td_error *err);
/* Fills the rest, from the bytes [0, data_start). */
td_status td_npy_read_dict(td_npy_header *header, const char *bytes, td_error *err);
