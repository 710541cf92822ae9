/* Finds a piece's values in the record that a .distcp file has for it. A record is a whole
 * torch.save file of that one piece, or else a safetensors file of all the pieces in the .distcp.
 */
#pragma once

#include "core/formats/table.h"

typedef struct td_piece_data {
    uint64_t offset; /* in the file */
    bool has_strides;
    uint64_t strides[TD_MAX_RANK], storage_bytes; /* as in td_tensor_extra, if it has strides */
} td_piece_data;

/* For a safetensors record, torch states the length of the values, which no zip can have. */
static inline bool td_piece_shares_record(const td_piece *piece)
{
    return piece->record_bytes == piece->part.bytes;
}

/* Reads a record that is not shared. */
td_status td_piece_locate(td_piece_data *data, const td_piece *piece, const td_file *file, int fd,
                          td_error *err);
/* Reads the one record of all these pieces, and sets their data_offset. */
td_status td_pieces_locate_shared(td_piece *pieces, size_t count, const td_file *file, int fd,
                                  td_error *err);
