/* Zip archives, as PyTorch and NumPy write them and as archivers rewrite them: zip64 too, with
 * members that are stored or deflated. */
#pragma once

#include "core/base/arena.h"
#include "core/formats/cursor.h"

enum { TD_ZIP_STORED = 0, TD_ZIP_DEFLATED = 8 };

typedef struct td_zip_member {
    td_text name; /* terminated */
    uint64_t header_offset;
    uint64_t offset; /* of its data; 0 until td_zip_locate */
    uint64_t packed_bytes, bytes;
    uint32_t crc;
    uint16_t method, flags;
} td_zip_member;

/* Zeroed means empty. */
typedef struct td_zip {
    /* By name. Directories, and what a file manager adds to an archive, are left out. */
    td_buffer members;
    td_arena arena;
} td_zip;

/* True of a file that is cut off within the signature, too. */
bool td_is_zip(td_text head);
/* Reads the central directory. The zip must be freed even after a failure. */
td_status td_zip_read(td_zip *zip, td_cursor *in, td_error *err);
void td_zip_free(td_zip *zip);

/* Puts the members in order, and fails if two have one name. */
td_status td_zip_sort(td_zip *zip, td_error *err);
/* NULL if there is none of that name. */
td_zip_member *td_zip_find(const td_zip *zip, td_text name);
/* Finds where the member's data starts, and checks that it can be read. */
td_status td_zip_locate(td_zip_member *member, td_cursor *in, td_error *err);

/* ---- The contents of a located member ---- */

/* Reads the member's first `length` bytes, which it must have. Reading all of a deflated member
 * checks its CRC. */
td_status td_zip_extract(void *dst, const td_zip_member *member, size_t length, td_cursor *in,
                         td_error *err);
bool td_zip_crc_matches(const td_zip_member *member, const void *contents);
/* Checks the CRC of every stored member, which serving never does. Succeeds if these bytes of the
 * file are not a zip. */
td_status td_zip_verify(td_extent start, uint64_t length, const td_cancel *cancel, td_error *err);

/* Adds a tensor that starts `skip` bytes into the member: in place, or staged if it is deflated.
 * The spec needs no offset or length, but must have strides. */
td_status td_zip_add_tensor(td_builder *table, td_tensor_spec spec, const td_zip_member *member,
                            uint64_t skip, td_error *err);

/* The importer's functions for the tensors that were staged. */
td_status td_zip_stream_open(void **stream, td_cursor *in, const td_tensor_spec *tensor,
                             td_error *err);
td_status td_zip_stream_read(void *stream, void *dst, size_t length, td_error *err);
void td_zip_stream_close(void *stream);
