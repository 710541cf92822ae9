/* The checks that need a file's whole table: extents, overlaps and duplicate names. */
#include "core/formats/builder.h"

#include "core/base/util.h"
#include "core/formats/limits.h"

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

/* How the tensors of one type fill the room that their offsets leave them. */
typedef struct fit {
    size_t exact;
    const td_tensor *misfit; /* or NULL */
} fit;

/* The end of the file bounds the last tensor, and may be due to a truncation or to trailing bytes.
 * It tells of a fork only if it fits larger blocks exactly, or those of a known fork: PrismML's
 * Q2_0 has 128 values in 34 bytes. */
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
            fits[t->dtype].exact += t->bytes >= 32 * alignment; /* or padding may hide a misfit */
        else if (is_last ? ends_as_a_fork_would(t, room, alignment) : room > 0)
            fits[t->dtype].misfit = t;
        end = t->offset;
        is_last = false;
    }
}

/* A type whose tensors never fit is not ours, and is listed as an unknown one is. */
static td_status disown_foreign_blocks(td_builder *builder, td_tensor *tensors, size_t count,
                                       td_error *err)
{
    fit fits[TD_DTYPE_COUNT] = {0};
    td_arena *arena = &builder->table->arena;
    td_buffer_sort(&builder->tensors, sizeof *tensors, offset_order);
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

/* ---- The whole table ---- */

static td_status check_overlap(td_builder *builder, td_tensor *tensors, size_t count, td_error *err)
{
    td_buffer_sort(&builder->tensors, sizeof *tensors, offset_order);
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
        /* The next tensor is all that bounds one whose type, and so whose size, is unknown. */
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
    if (builder->may_have_foreign_blocks)
        TD_TRY(disown_foreign_blocks(builder, tensors, count, err));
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

td_status td_builder_finish(td_builder *builder, td_error *err)
{
    if (builder->refusal.code != TD_OK)
        return (*err = builder->refusal).code;
    TD_TRY(check_tensors(builder, err));
    TD_TRY(td_buffer_check(&builder->warnings, err));
    td_buffer_sort(&builder->placements, sizeof(td_placement), td_placement_order);

    td_table *table = builder->table;
    td_arena *arena = &table->arena;
    table->tensors = td_arena_copy(arena, builder->tensors.data, builder->tensors.length);
    table->externals = td_arena_copy(arena, builder->externals.data, builder->externals.length);
    table->placements = td_arena_copy(arena, builder->placements.data, builder->placements.length);
    table->warnings = td_arena_copy(arena, builder->warnings.data, builder->warnings.length);
    TD_TRY(td_arena_check(arena, err));
    table->tensor_count = TD_ITEM_COUNT(&builder->tensors, td_tensor);
    table->external_count = TD_ITEM_COUNT(&builder->externals, td_external);
    table->placement_count = TD_ITEM_COUNT(&builder->placements, td_placement);
    table->warning_count = TD_ITEM_COUNT(&builder->warnings, const char *);
    return TD_OK;
}
