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
    /* Empty axes are left out of the check, so that any product of the others is safe too. */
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

/* Neighbours mostly share a type. */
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
    /* Which fields of a block were swapped is up to the writer, and no file says. */
    bool unswappable = tensor->flags & TD_TENSOR_BIG_ENDIAN && type->block_elements > 1;
    tensor->dtype = (uint8_t)(unswappable ? TD_DTYPE_UNKNOWN : dtype);
    if (tensor->dtype != TD_DTYPE_UNKNOWN)
        return;

    /* The name goes into a response header. */
    char *name = td_arena_text(&builder->table->arena, spec->dtype,
                               strnlen(spec->dtype, MAX_DTYPE_NAME_BYTES));
    for (char *c = name; c && *c; c++)
        if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
            *c = '?';
    extra->dtype_name = name;
}

static td_status check_spec(const td_tensor_spec *spec, const td_importer *importer, td_error *err)
{
    if (spec->rank > TD_MAX_RANK)
        return td_fail_limit(err, "axes in a tensor", TD_MAX_RANK);
    bool staged = spec->flags & TD_TENSOR_STAGED, packed = spec->flags & TD_TENSOR_PACKED;
    bool streams = importer->stream_open && importer->stream_read && importer->stream_close;
    bool plain_packed = !(spec->flags & ~(unsigned)(TD_TENSOR_PACKED | TD_TENSOR_HAS_PARAM_ID)) &&
                        !spec->strides && importer->read_values;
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
    TD_TRY(check_spec(spec, extra.importer, err));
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
    if (status != TD_OK && status != TD_UNSUPPORTED_DTYPE && table->refusal.code == TD_OK)
        table->refusal = *err;
    return status;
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
    td_buffer_free(&builder->warnings);
    td_buffer_free(&builder->scratch);
    json_decref(builder->external_numbers);
}
