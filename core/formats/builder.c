#include "core/formats/builder.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"

enum { MAX_WARNINGS = 16, MAX_DTYPE_NAME_BYTES = 64 };

#define KNOWN_FLAGS                                                                   \
    (TD_TENSOR_UNSIZED | TD_TENSOR_BIG_ENDIAN | TD_TENSOR_STAGED | TD_TENSOR_PACKED | \
     TD_TENSOR_HAS_PARAM_ID | TD_TENSOR_NEEDS_SCALES)

/* The members that every spec of ABI 1 has. Later ones count as zero when struct_size ends first.
 */
#define FIRST_SPEC_SIZE (offsetof(td_tensor_spec, detail_size) + sizeof(size_t))

static td_status find_external(uint16_t *index, td_builder *builder, const char *path,
                               td_error *err)
{
    while (td_starts_with(path, "./"))
        path += 2;
    const json_t *known = json_object_get(builder->external_numbers, path);
    size_t count = TD_ITEM_COUNT(&builder->externals, td_external);
    *index = (uint16_t)(known ? (size_t)json_integer_value(known) : count);
    if (known)
        return TD_OK;
    if (!td_path_stays_below(path) || strlen(path) > TD_MAX_NAME_BYTES)
        return td_fail(err, TD_INVALID_MODEL,
                       "it refers to '%.200s', which is not below its own directory; keep a "
                       "model's files together and name them by relative paths",
                       path);
    if (count == TD_MAX_FILES)
        return td_fail_limit(err, "files in a model", TD_MAX_FILES);

    td_external external = {td_arena_printf(&builder->table->arena, "%s", path), 0};
    td_buffer_append(&builder->externals, &external, sizeof external);
    if (!builder->external_numbers)
        builder->external_numbers = json_object();
    if (json_object_set_new_nocheck(builder->external_numbers, path, json_integer(*index)) != 0)
        return td_fail_memory(err);
    return td_buffer_check(&builder->externals, err);
}

/* Names are made UTF-8 here, so that a name copied from a listing always finds its tensor. */
static td_status keep_name(const char **kept, uint16_t *length, td_builder *builder, td_text name,
                           td_error *err)
{
    if (name.length > TD_MAX_NAME_BYTES)
        return td_fail_limit(err, "bytes in a tensor name", TD_MAX_NAME_BYTES);
    if (!td_is_utf8(name)) {
        td_buffer_truncate(&builder->scratch, 0);
        td_append_utf8(&builder->scratch, name);
        TD_TRY(td_buffer_check(&builder->scratch, err));
        name = td_text_in(&builder->scratch);
    }
    *length = (uint16_t)name.length;
    *kept = td_arena_text(&builder->table->arena, name.data, name.length);
    return *kept ? TD_OK : td_fail_memory(err);
}

static td_status count_elements(uint64_t *elements, const td_tensor_spec *spec, td_error *err)
{
    /* An empty axis counts as 1 here, so that no product of the other axes can overflow either. */
    uint64_t product = 1;
    bool empty = false;
    for (size_t axis = 0; axis < spec->rank; axis++) {
        empty |= spec->shape[axis] == 0;
        if (!td_mul_size(&product, product, td_max(spec->shape[axis], 1)) ||
            product > TD_MAX_ELEMENTS)
            return td_fail(err, TD_INVALID_MODEL, "its shape overflows" TD_CORRUPT);
    }
    *elements = empty ? 0 : product;
    return TD_OK;
}

static bool is_row_major(const td_tensor_spec *spec)
{
    uint64_t expected = 1;
    for (size_t axis = spec->rank; spec->strides && axis-- > 0; expected *= spec->shape[axis])
        if (spec->shape[axis] > 1 && spec->strides[axis] != expected)
            return false;
    return true;
}

static td_status measure_strides(td_tensor_extra *extra, const td_tensor_spec *spec,
                                 const td_dtype_info *type, td_error *err)
{
    if (type->block_elements > 1)
        return td_fail(err, TD_UNSUPPORTED_DTYPE, "%s cannot have strides; save it contiguous",
                       type->name);
    uint64_t reach = 1, step;
    bool fits = true;
    for (size_t axis = 0; axis < spec->rank && fits; axis++)
        fits = td_mul_size(&step, spec->shape[axis] - 1, spec->strides[axis]) &&
               td_add_size(&reach, reach, step);
    if (!fits || !td_mul_size(&extra->storage_bytes, reach, type->block_bytes))
        return td_fail(err, TD_INVALID_MODEL, "its strides overflow" TD_CORRUPT);
    extra->strides = spec->strides;
    return TD_OK;
}

/* Works out the tensor's sizes, and checks the stated one against them. */
static td_status measure(td_tensor *tensor, td_tensor_extra *extra, const td_tensor_spec *spec,
                         td_error *err)
{
    uint64_t elements = 0;
    TD_TRY(count_elements(&elements, spec, err));
    uint64_t stated = spec->flags & TD_TENSOR_UNSIZED ? 0 : spec->bytes;
    tensor->bytes = extra->storage_bytes = extra->file_bytes = stated;
    if (spec->flags & TD_TENSOR_PACKED && elements && !is_row_major(spec))
        extra->strides = spec->strides;
    if (tensor->dtype == TD_DTYPE_UNKNOWN)
        return TD_OK;

    const td_dtype_info *type = &td_dtypes[tensor->dtype];
    uint64_t row = spec->rank ? spec->shape[spec->rank - 1] : 1;
    if (type->type_class == TD_CLASS_BLOCK && row % type->block_elements != 0)
        return td_fail(err, TD_INVALID_MODEL,
                       "rows of %" PRIu64 " elements are not whole %s blocks of %u" TD_CORRUPT, row,
                       type->name, type->block_elements);
    tensor->bytes = td_ceil_div(elements, type->block_elements) * type->block_bytes;
    extra->storage_bytes = tensor->bytes;
    if (elements && !is_row_major(spec))
        TD_TRY(measure_strides(extra, spec, type, err));
    if (spec->flags & TD_TENSOR_STAGED)
        return extra->storage_bytes <= TD_MAX_STAGED_BYTES
                   ? TD_OK
                   : td_fail_limit(err, "bytes in a tensor once inflated", TD_MAX_STAGED_BYTES);

    extra->file_bytes = extra->storage_bytes;
    if (spec->flags & TD_TENSOR_UNSIZED || stated == extra->file_bytes ||
        (spec->strides && stated > extra->file_bytes))
        return TD_OK;
    return td_fail(err, TD_INVALID_MODEL,
                   "its shape and dtype %s need %" PRIu64 " bytes, but it has %" PRIu64 TD_CORRUPT,
                   type->name, extra->file_bytes, stated);
}

/* Tries the previous tensor's type first, since it is usually the same. */
static td_dtype find_dtype(const td_builder *builder, const char *name)
{
    const td_tensor *last = td_builder_last(builder);
    return last && strcmp(td_dtypes[last->dtype].name, name) == 0 ? last->dtype
                                                                  : td_dtype_by_name(name);
}

static void choose_dtype(td_tensor *tensor, td_tensor_extra *extra, td_builder *builder,
                         const td_tensor_spec *spec)
{
    bool packed = spec->flags & TD_TENSOR_PACKED;
    td_dtype dtype = packed ? TD_DTYPE_UNKNOWN : find_dtype(builder, spec->dtype);
    const td_dtype_info *type = &td_dtypes[dtype];
    if (type->block_bytes == 1)
        tensor->flags &= (uint8_t)~TD_TENSOR_BIG_ENDIAN;
    /* A big-endian block type cannot be read: no file says which of its fields were swapped. */
    bool unswappable = tensor->flags & TD_TENSOR_BIG_ENDIAN && type->block_elements > 1;
    tensor->dtype = (uint8_t)(unswappable ? TD_DTYPE_UNKNOWN : dtype);
    if (tensor->dtype != TD_DTYPE_UNKNOWN)
        return;

    /* The name is sent in an HTTP header, so only safe characters are kept. */
    char *name = td_arena_text(&builder->table->arena, spec->dtype,
                               strnlen(spec->dtype, MAX_DTYPE_NAME_BYTES));
    for (char *c = name; c && *c; c++)
        if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
            *c = '?';
    extra->dtype_name = name;
}

static td_status check_spec(const td_tensor_spec *spec, const td_builder *builder, td_error *err)
{
    const td_importer *importer = builder->table->importer;
    if (spec->rank > TD_MAX_RANK)
        return td_fail_limit(err, "axes in a tensor", TD_MAX_RANK);
    bool staged = spec->flags & TD_TENSOR_STAGED, packed = spec->flags & TD_TENSOR_PACKED;
    bool streams = importer->stream_open && importer->stream_read && importer->stream_close;
    bool plain_packed = !(spec->flags & ~(unsigned)(TD_TENSOR_PACKED | TD_TENSOR_HAS_PARAM_ID)) &&
                        (!spec->strides || builder->may_stride_packed) && importer->read_values;
    if (!spec->dtype || (spec->rank && !spec->shape) || (spec->detail_size && !spec->detail) ||
        spec->flags & ~(unsigned)KNOWN_FLAGS || (staged && !streams) || (packed && !plain_packed))
        return td_fail(err, TD_INVALID_MODEL,
                       "the %s importer described it in a way that cannot be; fix or "
                       "update that importer",
                       importer->format);
    return TD_OK;
}

static td_status describe(td_tensor *tensor, td_builder *builder, const td_tensor_spec *spec,
                          td_error *err)
{
    static atomic_uint_fast64_t serials;
    td_arena *arena = &builder->table->arena;
    td_tensor_extra extra = {.importer = builder->table->importer,
                             .detail_size = spec->detail_size,
                             .param_id = spec->param_id};
    TD_TRY(check_spec(spec, builder, err));
    tensor->ndim = (uint8_t)spec->rank;
    tensor->flags = (uint8_t)spec->flags;
    tensor->offset = spec->offset;
    choose_dtype(tensor, &extra, builder, spec);
    TD_TRY(measure(tensor, &extra, spec, err));

    uint64_t end;
    if (!td_add_size(&end, spec->offset, extra.file_bytes))
        return td_fail(err, TD_INVALID_MODEL, "its offset overflows" TD_CORRUPT);
    if (spec->file) {
        TD_TRY(find_external(&tensor->file, builder, spec->file, err));
        td_external *external = &TD_ITEMS(&builder->externals, td_external)[tensor->file++];
        external->bytes_needed = td_max(external->bytes_needed, end);
    }

    tensor->shape = td_arena_copy(arena, spec->shape, spec->rank * sizeof *spec->shape);
    if (extra.strides)
        extra.strides = td_arena_copy(arena, spec->strides, spec->rank * sizeof *spec->strides);
    if (spec->flags & TD_TENSOR_STAGED)
        extra.serial = ++serials;
    if (extra.detail_size)
        extra.detail = td_arena_copy(arena, spec->detail, spec->detail_size);
    if (extra.dtype_name || extra.strides ||
        spec->flags & (TD_TENSOR_STAGED | TD_TENSOR_HAS_PARAM_ID))
        tensor->extra = td_arena_copy(arena, &extra, sizeof extra);
    return td_arena_check(arena, err);
}

static td_status add_tensor(td_builder *table, const td_tensor_spec *tensor, td_error *err)
{
    if (!tensor || tensor->struct_size < FIRST_SPEC_SIZE || !tensor->name)
        return td_fail(err, TD_INVALID_MODEL,
                       "the %s importer reported a tensor without its struct_size or "
                       "name; fix that importer",
                       table->table->importer->format);
    if (TD_ITEM_COUNT(&table->tensors, td_tensor) == TD_MAX_TENSORS)
        return td_fail_limit(err, "tensors in a file", TD_MAX_TENSORS);

    td_tensor kept = {0};
    td_text name = {tensor->name, tensor->name_length};
    TD_TRY(keep_name(&kept.name, &kept.name_length, table, name, err));
    if (describe(&kept, table, tensor, err) != TD_OK)
        return td_error_context(err, "tensor '%.*s'", TD_SHOW(name));
    td_buffer_append(&table->tensors, &kept, sizeof kept);
    return td_buffer_check(&table->tensors, err);
}

td_status td_builder_add(td_builder *table, const td_tensor_spec *tensor, td_error *err)
{
    td_status status = add_tensor(table, tensor, err);
    if (status != TD_OK && status != TD_UNSUPPORTED_DTYPE && table->first_error.code == TD_OK)
        table->first_error = *err;
    return status;
}

td_status td_builder_reshape(td_builder *builder, const uint64_t *shape, size_t ndim, td_error *err)
{
    td_tensor *tensor = (td_tensor *)td_builder_last(builder);
    uint64_t elements = 0;
    td_error unused;
    if (count_elements(&elements, &(td_tensor_spec){.rank = ndim, .shape = shape}, &unused) !=
            TD_OK ||
        elements != td_tensor_elements(tensor)) {
        td_builder_warn(builder, "the original shape of '%.200s' does not fit it, and is ignored",
                        tensor->name);
        return TD_OK;
    }
    tensor->ndim = (uint8_t)ndim;
    tensor->shape = td_arena_copy(&builder->table->arena, shape, ndim * sizeof *shape);
    return td_arena_check(&builder->table->arena, err);
}

td_status td_builder_place(td_builder *builder, td_text name, const char *file, td_error *err)
{
    if (TD_ITEM_COUNT(&builder->placements, td_placement) == TD_MAX_TENSORS)
        return td_fail_limit(err, "tensors in a file", TD_MAX_TENSORS);
    td_placement placement = {0};
    TD_TRY(keep_name(&placement.name, &placement.name_length, builder, name, err));
    TD_TRY(find_external(&placement.external, builder, file, err));
    td_buffer_append(&builder->placements, &placement, sizeof placement);
    return td_buffer_check(&builder->placements, err);
}

td_status td_builder_need(td_builder *builder, const char *file, uint64_t bytes, td_error *err)
{
    uint16_t index;
    TD_TRY(find_external(&index, builder, file, err));
    td_external *external = &TD_ITEMS(&builder->externals, td_external)[index];
    external->bytes_needed = td_max(external->bytes_needed, bytes);
    return TD_OK;
}

static td_status keep_piece(td_builder *builder, td_piece *piece, const uint64_t *start,
                            td_error *err)
{
    td_arena *arena = &builder->table->arena;
    if (TD_ITEM_COUNT(&builder->pieces, td_piece) == TD_MAX_TENSORS)
        return td_fail_limit(err, "pieces", TD_MAX_TENSORS);
    if (arena->bytes > TD_MAX_HEADER_BYTES) /* a pickle can repeat a long one at no cost */
        return td_fail_limit(err, "bytes in the names and shapes of pieces", TD_MAX_HEADER_BYTES);
    for (size_t axis = 0; axis < piece->part.ndim; axis++)
        if (start[axis] > TD_MAX_ELEMENTS)
            return td_fail(err, TD_INVALID_MODEL, "a piece's start overflows" TD_CORRUPT);
    piece->start = td_arena_copy(arena, start, piece->part.ndim * sizeof *start);
    td_buffer_append(&builder->pieces, piece, sizeof *piece);
    TD_TRY(td_arena_check(arena, err));
    return td_buffer_check(&builder->pieces, err);
}

td_status td_builder_add_piece(td_builder *builder, const td_tensor_spec *part,
                               const uint64_t *start, const uint64_t *whole, uint64_t record_bytes,
                               td_error *err)
{
    td_piece piece = {.record_bytes = record_bytes};
    td_text name = {part->name, part->name_length};
    TD_TRY(keep_name(&piece.part.name, &piece.part.name_length, builder, name, err));
    TD_TRY(describe(&piece.part, builder, part, err));
    piece.whole = td_arena_copy(&builder->table->arena, whole, part->rank * sizeof *whole);
    return keep_piece(builder, &piece, start, err);
}

td_status td_builder_mark_piece(td_builder *builder, td_text name, const uint64_t *start,
                                size_t ndim, td_error *err)
{
    td_piece piece = {.part.ndim = (uint8_t)ndim};
    TD_TRY(keep_name(&piece.part.name, &piece.part.name_length, builder, name, err));
    return keep_piece(builder, &piece, start, err);
}

void td_builder_set_data_start(td_builder *table, uint64_t offset)
{
    table->data_start = offset;
}

void td_builder_set_version(td_builder *table, uint32_t format_version)
{
    table->table->version = format_version;
}

void td_builder_set_alignment(td_builder *table, uint32_t alignment)
{
    table->table->alignment = alignment;
}

void td_builder_forbid_overlap(td_builder *table)
{
    table->overlap_forbidden = true;
}

void td_builder_set_split(td_builder *table, uint32_t index, uint32_t count, uint64_t tensors)
{
    table->table->split_index = index;
    table->table->split_count = count;
    table->table->split_tensors = tensors;
}

void td_builder_warn(td_builder *table, const char *format, ...)
{
    if (TD_ITEM_COUNT(&table->warnings, const char *) == MAX_WARNINGS)
        return;
    char text[512];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    const char *warning = td_arena_printf(&table->table->arena, "%s", text);
    td_buffer_append(&table->warnings, &warning, sizeof warning);
}

void td_builder_free(td_builder *builder)
{
    td_buffer_free(&builder->tensors);
    td_buffer_free(&builder->externals);
    td_buffer_free(&builder->placements);
    td_buffer_free(&builder->pieces);
    td_buffer_free(&builder->warnings);
    td_buffer_free(&builder->scratch);
    json_decref(builder->external_numbers);
}

/* ---- Extents, once the whole table is known ---- */

static uint64_t file_bytes(const td_tensor *tensor)
{
    return tensor->extra ? tensor->extra->file_bytes : tensor->bytes;
}

static td_status place_in_file(td_tensor *tensors, size_t count, const td_builder *builder,
                               td_error *err)
{
    uint64_t needed = 0, end, size = builder->table->file.stamp.size;
    for (td_tensor *t = tensors; t < tensors + count; t++) {
        if (t->file)
            continue;
        if (!td_add_size(&t->offset, t->offset, builder->data_start) ||
            !td_add_size(&end, t->offset, file_bytes(t)))
            return td_fail(err, TD_INVALID_MODEL,
                           "tensor '%.200s': its offset overflows" TD_CORRUPT, t->name);
        needed = td_max(needed, end);
    }
    return needed > size ? td_fail_truncated(err, size, needed) : TD_OK;
}

static int offset_order(const void *left, const void *right)
{
    const td_tensor *a = left, *b = right;
    if (a->file != b->file)
        return a->file - b->file;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* ---- Block types that a fork has given another size ---- */

/* Whether the tensors of one type have the size that the gaps between offsets suggest. */
typedef struct fit {
    size_t exact;
    const td_tensor *misfit; /* or NULL */
} fit;

/* The last tensor's room ends with the file, so a wrong size may only mean a truncated file or
 * trailing bytes. It counts as a fork's only if it fits larger blocks exactly, or the blocks of a
 * known fork: PrismML's Q2_0 has 128 values in 34 bytes. */
static bool ends_as_a_fork_would(const td_tensor *last, uint64_t room, uint64_t alignment)
{
    uint64_t elements = td_tensor_elements(last);
    uint64_t blocks = elements / td_dtypes[last->dtype].block_elements;
    if (room > last->bytes)
        return blocks >= 8 * alignment && room % blocks < alignment && room < 2 * last->bytes;
    uint64_t bytes = elements / 128 * 34;
    return last->dtype == TD_Q2_0 && elements % 128 == 0 && room >= bytes &&
           room - bytes < alignment;
}

static void measure_fits(fit *fits, const td_builder *builder, const td_tensor *tensors,
                         size_t count)
{
    uint64_t size = builder->table->file.stamp.size, alignment = builder->table->alignment;
    uint64_t end = size - td_min(size, builder->data_start);
    bool is_last = true;
    for (const td_tensor *t = tensors + count; t-- > tensors;) {
        if (!td_tensor_elements(t))
            continue;
        uint64_t room = end - td_min(end, t->offset);
        if (room >= t->bytes && room - t->bytes < alignment)
            fits[t->dtype].exact +=
                t->bytes >= 32 * alignment; /* in less, padding may hide a misfit */
        else if (is_last ? ends_as_a_fork_would(t, room, alignment) : room > 0)
            fits[t->dtype].misfit = t;
        end = t->offset;
        is_last = false;
    }
}

/* If some tensors of a block type have the wrong size and none has the right one, a fork wrote
 * them. They become an unknown type, which is listed but not served. */
static td_status mark_foreign_blocks(td_builder *builder, td_tensor *tensors, size_t count,
                                     td_error *err)
{
    fit fits[TD_DTYPE_COUNT] = {0};
    td_arena *arena = &builder->table->arena;
    measure_fits(fits, builder, tensors, count);
    for (size_t dtype = 0; dtype < TD_DTYPE_COUNT; dtype++) {
        const td_dtype_info *type = &td_dtypes[dtype];
        if (type->type_class != TD_CLASS_BLOCK || !fits[dtype].misfit || fits[dtype].exact)
            continue;
        td_builder_warn(builder,
                        "its %s tensors, such as '%.200s', are not of the size that ggml gives "
                        "that type, so a fork with another layout wrote them",
                        type->name, fits[dtype].misfit->name);
        td_tensor_extra extra = {.dtype_name = td_arena_printf(arena, "FOREIGN_%s", type->name)};
        const td_tensor_extra *shared = td_arena_copy(arena, &extra, sizeof extra);
        for (td_tensor *t = tensors; t < tensors + count; t++)
            if (t->dtype == dtype) {
                t->dtype = TD_DTYPE_UNKNOWN;
                t->extra = shared;
                t->bytes = 0;
            }
    }
    return td_arena_check(arena, err);
}

/* ---- Overlaps and duplicate names ---- */

static td_status check_overlap(td_builder *builder, td_tensor *tensors, size_t count, td_error *err)
{
    uint64_t file_size = builder->table->file.stamp.size, alignment = builder->table->alignment;
    const td_tensor *next = NULL, *before_gap = NULL;
    for (size_t i = count; i-- > 0;) {
        td_tensor *t = &tensors[i];
        if (t->file || (!file_bytes(t) && t->dtype != TD_DTYPE_UNKNOWN))
            continue;
        uint64_t room = (next ? next->offset : file_size) - t->offset;
        if (next && file_bytes(t) > room)
            return td_fail(err, TD_INVALID_MODEL,
                           "tensors '%.200s' and '%.200s' overlap" TD_CORRUPT, t->name, next->name);
        /* A tensor of unknown type and size is assumed to reach to the next one. */
        if (t->dtype == TD_DTYPE_UNKNOWN && t->flags & TD_TENSOR_UNSIZED)
            t->bytes = room;
        if (!next && !t->bytes && t->flags & TD_TENSOR_UNSIZED && td_tensor_elements(t))
            return td_fail_truncated(err, file_size, file_size + 1);
        if (next && alignment && room - td_min(room, t->bytes) >= alignment)
            before_gap = t;
        if (t->bytes)
            next = t;
    }
    if (before_gap)
        td_builder_warn(builder, "more than padding follows tensor '%.200s'", before_gap->name);
    return TD_OK;
}

static void warn_of_unknown_types(td_builder *builder, const td_tensor *tensors, size_t count)
{
    const td_tensor *first = NULL;
    size_t unknown = 0;
    for (const td_tensor *t = tensors; t < tensors + count; t++)
        if (t->dtype == TD_DTYPE_UNKNOWN && !(t->flags & TD_TENSOR_PACKED) && unknown++ == 0)
            first = t;
    if (first)
        td_builder_warn(builder,
                        "%zu of its tensors cannot be served, such as '%.200s', whose "
                        "type %s%s is not supported",
                        unknown, first->name, td_tensor_dtype_name(first),
                        first->flags & TD_TENSOR_BIG_ENDIAN ? " (big-endian)" : "");
}

static td_status check_tensors(td_builder *builder, td_error *err)
{
    td_tensor *tensors = TD_ITEMS(&builder->tensors, td_tensor);
    size_t count = TD_ITEM_COUNT(&builder->tensors, td_tensor);
    if (!count)
        return TD_OK;
    if (builder->may_have_foreign_blocks || builder->overlap_forbidden)
        td_buffer_sort(&builder->tensors, sizeof *tensors, offset_order);
    if (builder->may_have_foreign_blocks)
        TD_TRY(mark_foreign_blocks(builder, tensors, count, err));
    TD_TRY(place_in_file(tensors, count, builder, err));
    if (builder->overlap_forbidden)
        TD_TRY(check_overlap(builder, tensors, count, err));

    td_buffer_sort(&builder->tensors, sizeof *tensors, td_tensor_order);
    for (size_t i = 1; i < count; i++)
        if (td_tensor_order(&tensors[i - 1], &tensors[i]) == 0)
            return td_fail(err, TD_INVALID_MODEL,
                           "two tensors are named '%.200s' (a duplicate name)" TD_CORRUPT,
                           tensors[i].name);
    warn_of_unknown_types(builder, tensors, count);
    return TD_OK;
}

/* Gives each marked piece its tensor. */
static td_status match_pieces(td_builder *builder, td_error *err)
{
    size_t count = TD_ITEM_COUNT(&builder->tensors, td_tensor);
    bool matches = TD_ITEM_COUNT(&builder->pieces, td_piece) == count;
    td_buffer_sort(&builder->pieces, sizeof(td_piece), td_tensor_order);
    for (size_t i = 0; matches && i < count; i++) {
        const td_tensor *tensor = &TD_ITEMS(&builder->tensors, td_tensor)[i];
        td_piece *piece = &TD_ITEMS(&builder->pieces, td_piece)[i];
        matches = !td_tensor_order(&piece->part, tensor) && piece->part.ndim == tensor->ndim;
        piece->part = *tensor;
        piece->data_offset = tensor->offset;
    }
    return matches ? TD_OK
                   : td_fail(err, TD_INVALID_MODEL,
                             "it is part of a distributed checkpoint (DCP), but does not give each "
                             "of its tensors one offset for each axis; save it again");
}

static void warn_of_unknown_pieces(td_builder *builder)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&builder->pieces, td_piece); i++) {
        const td_tensor *part = &TD_ITEMS(&builder->pieces, td_piece)[i].part;
        if (part->dtype != TD_DTYPE_UNKNOWN)
            continue;
        td_builder_warn(builder,
                        "some of its tensors cannot be served, such as '%.200s', whose type %s is "
                        "not supported",
                        part->name, td_tensor_dtype_name(part));
        return;
    }
}

td_status td_builder_finish(td_builder *builder, td_error *err)
{
    if (builder->first_error.code != TD_OK)
        return (*err = builder->first_error).code;
    TD_TRY(check_tensors(builder, err));
    if (builder->table->holds_pieces && !builder->externals.length)
        TD_TRY(match_pieces(builder, err));
    else
        warn_of_unknown_pieces(builder);
    TD_TRY(td_buffer_check(&builder->warnings, err));
    td_buffer_sort(&builder->placements, sizeof(td_placement), td_placement_order);

    td_table *table = builder->table;
    td_arena *arena = &table->arena;
    table->tensors = td_arena_copy(arena, builder->tensors.data, builder->tensors.length);
    table->externals = td_arena_copy(arena, builder->externals.data, builder->externals.length);
    table->placements = td_arena_copy(arena, builder->placements.data, builder->placements.length);
    table->pieces = td_arena_copy(arena, builder->pieces.data, builder->pieces.length);
    table->warnings = td_arena_copy(arena, builder->warnings.data, builder->warnings.length);
    TD_TRY(td_arena_check(arena, err));
    table->tensor_count = TD_ITEM_COUNT(&builder->tensors, td_tensor);
    table->external_count = TD_ITEM_COUNT(&builder->externals, td_external);
    table->placement_count = TD_ITEM_COUNT(&builder->placements, td_placement);
    table->piece_count = TD_ITEM_COUNT(&builder->pieces, td_piece);
    table->warning_count = TD_ITEM_COUNT(&builder->warnings, const char *);
    return TD_OK;
}
