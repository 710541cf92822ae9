#include "core/formats/piece.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/import.h"
#include "core/formats/limits.h"
#include "core/formats/registry.h"

static td_status check_found(const td_tensor *found, const td_tensor *stated, td_error *err)
{
    if (!found || found->dtype != stated->dtype ||
        !td_shapes_equal(found->shape, found->ndim, stated->shape, stated->ndim))
        return td_fail(err, TD_INVALID_MODEL,
                       "it is not the piece that the checkpoint's metadata describes; let a save "
                       "that is under way finish, or save the checkpoint again");
    if (found->flags & (TD_TENSOR_STAGED | TD_TENSOR_BIG_ENDIAN))
        return td_fail(err, TD_INVALID_MODEL,
                       "it is deflated or big-endian; convert the checkpoint with torch");
    return TD_OK;
}

static td_status blame(const td_piece *piece, const td_file *file, td_error *err)
{
    return td_error_context(err, "%.200s: the piece of '%.200s' at byte %" PRIu64, file->name,
                            piece->part.name, piece->part.offset);
}

td_status td_piece_locate(td_piece_data *data, const td_piece *piece, const td_file *file, int fd,
                          td_error *err)
{
    td_table *record;
    td_status status =
        td_table_read_record(&record, (td_extent){file, piece->part.offset}, piece->record_bytes,
                             fd, &td_format_pytorch.importer, err);
    const td_tensor *found = status == TD_OK && record->tensor_count == 1 ? record->tensors : NULL;
    if (status == TD_OK)
        status = check_found(found, &piece->part, err);
    if (status == TD_OK && found) {
        data->offset = piece->part.offset + found->offset;
        data->has_strides = !td_tensor_is_extent(found);
        if (data->has_strides) {
            memcpy(data->strides, found->extra->strides, found->ndim * sizeof *data->strides);
            data->storage_bytes = found->extra->storage_bytes;
        }
    }
    td_table_unref(record);
    return status == TD_OK ? TD_OK : blame(piece, file, err);
}

/* The record has one entry for a name. If a rank saved two pieces of a tensor in it, one is lost,
 * and only the start shows which. */
static td_status find_in_record(td_piece *piece, const td_table *record, td_error *err)
{
    const td_piece *found =
        record->piece_count
            ? bsearch(piece, record->pieces, record->piece_count, sizeof *piece, td_tensor_order)
            : NULL;
    if (!found || !td_shapes_equal(found->start, found->part.ndim, piece->start, piece->part.ndim))
        return check_found(NULL, &piece->part, err);
    piece->data_offset = piece->part.offset + found->part.offset;
    return check_found(&found->part, &piece->part, err);
}

td_status td_pieces_locate_shared(td_piece *pieces, size_t count, const td_file *file, int fd,
                                  td_error *err)
{
    td_table *record;
    uint64_t offset = pieces->part.offset;
    td_status status =
        td_table_read_record(&record, (td_extent){file, offset}, file->stamp.size - offset, fd,
                             &td_format_safetensors.importer, err);
    size_t at = 0;
    while (status == TD_OK && at < count &&
           (status = find_in_record(&pieces[at], record, err)) == TD_OK)
        at++;
    td_table_unref(record);
    return status == TD_OK ? TD_OK : blame(&pieces[at], file, err);
}
