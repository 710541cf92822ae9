#include "core/model/pieces.h"

#include <stdlib.h>

#include "core/base/open_files.h"
#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/piece.h"
#include "core/model/tiling.h"

typedef struct joiner {
    const td_member *members;
    const char **file_names;
    td_piece *pieces;
    size_t count;
    td_open_files files;
    td_arena *arena;
} joiner;

/* Copies the pieces of all tables, and numbers their files as the model does. */
static td_status collect(joiner *j, size_t member_count, td_error *err)
{
    size_t tables = 0;
    while (tables < member_count && j->members[tables].table)
        j->count += j->members[tables++].table->piece_count;
    j->file_names = td_arena_alloc(j->arena, member_count * sizeof *j->file_names);
    td_piece *next = j->pieces = td_arena_alloc(j->arena, j->count * sizeof *next);
    if (!j->file_names || !next)
        return td_fail_memory(err);
    for (size_t i = 0; i < member_count; i++)
        j->file_names[i] = j->members[i].file.name;
    for (size_t i = 0, first_external = tables; i < tables; i++) {
        const td_table *table = j->members[i].table;
        for (size_t p = 0; p < table->piece_count; p++, next++) {
            *next = table->pieces[p];
            next->part.file =
                (uint16_t)(next->part.file ? first_external + next->part.file - 1 : i);
        }
        first_external += table->external_count;
    }
    return TD_OK;
}

/* ---- Shared records. Each is read now, since reading it for each piece would be quadratic. ----
 */

static bool needs_shared_record(const td_piece *piece)
{
    return piece->part.bytes && td_piece_shares_record(piece);
}

static int record_order(const void *left, const void *right)
{
    const td_piece *a = left, *b = right;
    if (needs_shared_record(a) != needs_shared_record(b))
        return needs_shared_record(a) ? -1 : 1;
    return a->part.file - b->part.file;
}

static td_status locate_shared(joiner *j, td_error *err)
{
    qsort(j->pieces, j->count, sizeof *j->pieces, record_order);
    td_piece *last = j->pieces + j->count;
    for (td_piece *first = j->pieces, *end; first < last && needs_shared_record(first);
         first = end) {
        for (end = first + 1; end < last && !record_order(first, end); end++)
            if (end->part.offset != first->part.offset)
                return td_fail(err, TD_INVALID_MODEL,
                               "%.200s holds its pieces neither as torch.save nor as safetensors "
                               "does; convert the checkpoint with the program that saved it",
                               j->file_names[first->part.file]);
        int fd;
        const td_file *file = &j->members[first->part.file].file;
        TD_TRY(td_open_files_get(&fd, &j->files, file, err));
        TD_TRY(td_pieces_locate_shared(first, (size_t)(end - first), file, fd, err));
    }
    return TD_OK;
}

/* ---- One tensor ---- */

/* Safetensors do not state the whole shape, so it is taken to end where the pieces do. */
static td_status find_shape(uint64_t *shape, const joiner *j, const td_piece *pieces, size_t count,
                            td_error *err)
{
    const td_tensor *first = &pieces->part;
    for (const td_piece *p = pieces; p < pieces + count; p++) {
        if (p->part.ndim != first->ndim ||
            strcmp(td_tensor_dtype_name(&p->part), td_tensor_dtype_name(first)) != 0 ||
            (p->whole && !td_shapes_equal(p->whole, first->ndim, pieces->whole, first->ndim)))
            return td_fail(err, TD_INVALID_MODEL,
                           "its pieces in %.200s and %.200s differ in dtype or shape; remove the "
                           "files of any other save from the folder",
                           j->file_names[first->file], j->file_names[p->part.file]);
        for (size_t axis = 0; axis < first->ndim; axis++) {
            uint64_t end = p->start[axis] + p->part.shape[axis];
            if (p->whole && end > p->whole[axis] && td_tensor_elements(&p->part))
                return td_fail(err, TD_INVALID_MODEL,
                               "its piece in %.200s reaches outside it" TD_CORRUPT,
                               j->file_names[p->part.file]);
            shape[axis] = p->whole ? p->whole[axis] : td_max(shape[axis], end);
        }
    }
    uint64_t elements = 1;
    for (size_t axis = 0; axis < first->ndim; axis++)
        if (!td_mul_size(&elements, elements, td_max(shape[axis], 1)) || elements > TD_MAX_ELEMENTS)
            return td_fail(err, TD_INVALID_MODEL, "its shape overflows" TD_CORRUPT);
    return TD_OK;
}

/* Uneven sharding leaves some ranks with empty pieces. Returns how many others there are. */
static size_t move_empty_to_end(td_piece *pieces, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        td_piece piece = pieces[i];
        if (!td_tensor_elements(&piece.part))
            continue;
        pieces[i] = pieces[kept];
        pieces[kept++] = piece;
    }
    return kept;
}

/* A tensor of one piece becomes an ordinary one, so its record is read now. */
static td_status take_piece(td_tensor *tensor, joiner *j, const td_piece *piece, td_error *err)
{
    td_piece_data data = {.offset = piece->data_offset};
    if (!data.offset) {
        int fd;
        const td_file *file = &j->members[piece->part.file].file;
        TD_TRY(td_open_files_get(&fd, &j->files, file, err));
        TD_TRY(td_piece_locate(&data, piece, file, fd, err));
    }
    tensor->file = piece->part.file;
    tensor->offset = data.offset;
    if (data.has_strides) {
        td_tensor_extra extra = {
            .strides = td_arena_copy(j->arena, data.strides, tensor->ndim * sizeof *data.strides),
            .file_bytes = data.storage_bytes,
            .storage_bytes = data.storage_bytes};
        tensor->extra = td_arena_copy(j->arena, &extra, sizeof extra);
    }
    return td_arena_check(j->arena, err);
}

static td_status join(td_tensor *tensor, joiner *j, td_piece *pieces, size_t count, td_error *err)
{
    *tensor = pieces->part;
    uint64_t *shape = td_arena_alloc(j->arena, tensor->ndim * sizeof *shape);
    TD_TRY(shape ? find_shape(shape, j, pieces, count, err) : td_fail_memory(err));
    tensor->shape = shape;
    tensor->bytes = 0;
    if (!td_tensor_elements(tensor) || tensor->dtype == TD_DTYPE_UNKNOWN)
        return TD_OK;

    td_tile root;
    TD_TRY(td_tile_pieces(&root, pieces, move_empty_to_end(pieces, count), shape, j->file_names,
                          j->arena, err));
    const td_dtype_info *type = &td_dtypes[tensor->dtype];
    if (!root.count) {
        tensor->bytes = root.piece->part.bytes;
        return take_piece(tensor, j, root.piece, err);
    }
    if (type->block_elements > 1)
        return td_fail(err, TD_INVALID_MODEL,
                       "pieces of %s are not assembled; consolidate the checkpoint with torch",
                       type->name);
    tensor->bytes = td_tensor_elements(tensor) * type->block_bytes;
    tensor->file = pieces->part.file;
    tensor->offset = pieces->part.offset;
    td_tensor_extra extra = {.tiling = td_arena_copy(j->arena, &root, sizeof root)};
    tensor->extra = td_arena_copy(j->arena, &extra, sizeof extra);
    return td_arena_check(j->arena, err);
}

/* ---- All of them ---- */

static int piece_order(const void *left, const void *right)
{
    const td_piece *a = left, *b = right;
    int order = td_tensor_order(&a->part, &b->part);
    return order ? order : a->part.file - b->part.file;
}

static td_status join_all(td_model *model, joiner *j, size_t member_count, td_error *err)
{
    TD_TRY(collect(j, member_count, err));
    TD_TRY(locate_shared(j, err));
    qsort(j->pieces, j->count, sizeof *j->pieces, piece_order);
    size_t names = 0;
    for (size_t i = 0; i < j->count; i++)
        names += !i || td_tensor_order(&j->pieces[i - 1].part, &j->pieces[i].part);
    td_tensor *tensors = td_arena_alloc(j->arena, names * sizeof *tensors), *next = tensors;
    if (!tensors)
        return td_fail_memory(err);

    td_piece *last = j->pieces + j->count;
    for (td_piece *first = j->pieces, *end; first < last; first = end, next++) {
        for (end = first + 1; end < last && !td_tensor_order(&first->part, &end->part);)
            end++;
        if (join(next, j, first, (size_t)(end - first), err) != TD_OK)
            return td_error_context(err, "tensor '%.200s'", next->name);
    }
    model->tensors = tensors;
    model->tensor_count = names;
    model->pieces = j->pieces;
    model->piece_count = j->count;
    return TD_OK;
}

td_status td_join_pieces(td_model *model, const td_member *members, size_t member_count,
                         td_arena *arena, td_error *err)
{
    joiner j = {members, .arena = arena};
    td_status status = join_all(model, &j, member_count, err);
    td_open_files_close(&j.files);
    return status;
}
