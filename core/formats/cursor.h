/* The one bounds-checked, buffered reader that importers use. Its public half is in
 * tensord_plugin.h. */
#pragma once

#include "core/base/file.h"
#include "core/base/hash.h"
#include "core/base/text.h"

struct td_cursor {
    const td_file *file;
    int fd; /* borrowed */
    bool big_endian;
    uint64_t base; /* where the file starts in `fd`, if it is a record inside another */
    uint64_t position;
    uint8_t *window; /* holds the file's bytes [window_start, window_start + window_length) */
    uint64_t window_start;
    size_t window_length, capacity, read_ahead;
    td_hash *hash; /* if set, every byte read from the file is added to it */
    uint64_t bytes_read;
    td_error error;
};

void td_cursor_init(td_cursor *in, const td_file *file, int fd);
/* Over a run of a file, as if that were a file of its own. It is described in `record`, which must
 * last as long as the cursor. */
void td_cursor_init_record(td_cursor *in, td_file *record, td_extent start, uint64_t length,
                           int fd);
void td_cursor_free(td_cursor *in);

/* At least min(wanted, td_remaining) bytes at the position, which does not move; fewer only after
 * a failure. Valid until the next call on the cursor. */
td_text td_cursor_peek(td_cursor *in, size_t wanted);
/* The file's name without its extension. A tensor that has no name is given this one. */
td_text td_cursor_stem(const td_cursor *in);

/* The status of a call to an importer. A failed read comes first, since the importer then saw only
 * zeros. */
td_status td_importer_result(td_status returned, const td_cursor *in, td_error *err);
