/* Reads one file, or one tensor of it, at a time, however the tensor is stored. It holds a single
 * descriptor, whatever the number of shards that a view runs through. */
#pragma once

#include "core/formats/cursor.h"
#include "core/source/staging.h"

typedef struct td_source {
    td_staging *staging;
    const td_file *file; /* NULL while nothing is open */
    int fd;

    const td_tensor *tensor;
    td_staged *staged;
    /* For a tensor that its importer reads: */
    td_tensor_spec spec;
    td_cursor cursor;
    void *stream;
    bool streaming, verified;
    uint64_t streamed;
} td_source;

/* Both check that the file is still the one indexed, and do nothing if it is open already. */
td_status td_source_open_file(td_source *source, const td_file *file, td_error *err);
td_status td_source_open_tensor(td_source *source, const td_file *file, const td_tensor *tensor,
                                td_error *err);
void td_source_close(td_source *source);

/* Blocks of the tensor's storage, little-endian. For a packed tensor, its values as F32. */
td_status td_source_read(td_source *source, uint8_t *dst, uint64_t first, size_t count,
                         td_error *err);
/* Decodes the rest of a tensor that is being streamed: damage shows only at its end. */
td_status td_source_verify(td_source *source, td_error *err);
/* Fails if what was read may have been written to meanwhile. */
td_status td_source_check(const td_source *source, td_error *err);
