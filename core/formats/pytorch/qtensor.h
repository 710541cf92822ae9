/* torch's quantized tensors: value = (code - zero point) * scale, with one scale and zero point for
 * the tensor, or one of each for every channel along an axis. */
#pragma once

#include "core/formats/zip.h"
#include "kernels/dtype.h"

/* A number for each channel, in the file. Zeroed if they cannot be read in place. */
typedef struct td_qtensor_list {
    uint64_t offset;
    td_dtype dtype;
} td_qtensor_list;

typedef struct td_qtensor {
    double scale; /* these two are 0 with channels */
    int zero;
    bool has_channels;
    size_t axis;
    td_qtensor_list scales, zeros;

    /* td_qtensor_plan sets these. */
    td_dtype codes;
    uint64_t channels, channel_run; /* in the storage, this many codes in a row share a channel */
} td_qtensor;

/* Makes the spec, which has its dtype, shape and strides, that of a packed tensor whose codes begin
 * `skip` bytes into the storage. The spec borrows `q`. False, and no change to the spec, if the
 * values cannot be had. */
bool td_qtensor_plan(td_qtensor *q, td_tensor_spec *spec, const td_zip_member *storage,
                     uint64_t skip);

/* The importer's read_values. It counts the elements of the storage. */
td_status td_qtensor_read_values(float *dst, td_cursor *in, const td_tensor_spec *tensor,
                                 uint64_t first, size_t count, td_error *err);
