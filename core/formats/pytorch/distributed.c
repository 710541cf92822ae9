/* The .metadata file of torch.distributed.checkpoint. It is a pickle of these objects:
 *
 *   Metadata
 *     state_dict_metadata   {name: TensorStorageMetadata(properties, size, chunks)
 *                                  or BytesStorageMetadata()}
 *     storage_data          {MetadataIndex(fqn, offset):
 *                                _StorageInfo(relative_path, offset, length)}
 *
 * A chunk has `offsets` and `sizes`, and its name and offsets are its key in storage_data. */
#include <malloc.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/limits.h"
#include "core/formats/pytorch/opcodes.h"
#include "core/formats/pytorch/types.h"
#include "core/formats/registry.h"

#define CONSOLIDATE "; convert the checkpoint with the program that saved it"

enum { MAX_ATTRIBUTES = 8, LARGE_PICKLE_BYTES = 8 << 20 };

/* The attributes that we read come first, and then those that do not bear on a tensor's values. */
typedef struct py_class {
    const char *name, *attributes[MAX_ATTRIBUTES];
} py_class;

static const py_class metadata_class = {"Metadata",
                                        {"state_dict_metadata", "storage_data", "version",
                                         "mcore_data", "planner_data", "storage_meta",
                                         "all_local_plans"}};
static const py_class tensor_class = {"TensorStorageMetadata", {"properties", "size", "chunks"}};
static const py_class chunk_class = {"ChunkStorageMetadata", {"offsets", "sizes"}};
static const py_class index_class = {"MetadataIndex", {"fqn", "offset", "index"}};
static const py_class info_class = {"_StorageInfo",
                                    {"relative_path", "offset", "length", "transform_descriptors"}};

enum { TENSORS, STORAGE, VERSION, MEGATRON };
enum { PROPERTIES, SIZE, CHUNKS };
enum { OFFSETS, SIZES };
enum { FQN, START };
enum { PATH, OFFSET, LENGTH, TRANSFORMS };

/* One entry of storage_data. */
typedef struct record {
    td_text name;
    td_py start; /* a list of sizes; None for an item that is no tensor */
    const char *path;
    uint64_t offset, length;
} record;

typedef struct importer {
    td_builder *table;
    td_buffer records;   /* record, sorted */
    td_buffer flattened; /* record with only a name, sorted */
} importer;

/* ---- Objects ---- */

/* The module is ignored, since it has moved between versions. */
static bool is_instance(td_py object, const char *class_name)
{
    const char *dot = strrchr(td_py_maker(object), '.');
    return dot && strcmp(dot + 1, class_name) == 0;
}

/* Puts the object's attributes in the order of the class. One that it lacks is None. */
static td_status unpack(td_py values[MAX_ATTRIBUTES], td_py object, const py_class *class,
                        td_error *err)
{
    memset(values, 0, MAX_ATTRIBUTES * sizeof *values);
    if (!is_instance(object, class->name))
        return td_fail(err, TD_INVALID_MODEL, "it has '%.200s' where a %s belongs" CONSOLIDATE,
                       object.kind == TD_PY_OBJECT ? td_py_maker(object) : "a plain value",
                       class->name);
    td_py_run pairs = td_py_pairs(object.node->state);
    for (size_t i = 0; i < pairs.count; i += 2) {
        td_text key = td_py_text(pairs.values[i]);
        size_t at = 0;
        while (class->attributes[at] && !td_text_is(key, class->attributes[at]))
            at++;
        if (!class->attributes[at] || i == 2 * MAX_ATTRIBUTES)
            return td_fail(err, TD_INVALID_MODEL,
                           "a %s has the attribute '%.*s', which tensord does not know" CONSOLIDATE,
                           class->name, TD_SHOW(key));
        values[at] = pairs.values[i + 1];
    }
    return TD_OK;
}

/* ---- Where the pieces are stored ---- */

static int record_order(const void *left, const void *right)
{
    const record *a = left, *b = right;
    size_t ndim = td_py_count(a->start);
    int order = td_text_compare(a->name, b->name);
    if (order || ndim != td_py_count(b->start))
        return order ? order : ndim < td_py_count(b->start) ? -1 : 1;
    for (size_t axis = 0; axis < ndim; axis++) {
        int64_t x = td_py_item(a->start, axis).integer, y = td_py_item(b->start, axis).integer;
        if (x != y)
            return x < y ? -1 : 1;
    }
    return 0;
}

static const record *find_record(const td_buffer *records, td_text name, td_py start)
{
    record key = {name, .start = start};
    size_t count = TD_ITEM_COUNT(records, record);
    return count ? bsearch(&key, records->data, count, sizeof key, record_order) : NULL;
}

static td_status read_name(td_text *name, td_py value, td_error *err)
{
    *name = td_py_text(value);
    if (value.kind != TD_PY_TEXT || strnlen(name->data, TD_MAX_NAME_BYTES + 1) != name->length)
        return td_fail(err, TD_INVALID_MODEL,
                       "a name or path is not text of up to %d bytes" TD_CORRUPT,
                       TD_MAX_NAME_BYTES);
    return TD_OK;
}

static td_status read_record(importer *im, td_py key, td_py value, td_error *err)
{
    td_py index[MAX_ATTRIBUTES], info[MAX_ATTRIBUTES];
    TD_TRY(unpack(index, key, &index_class, err));
    TD_TRY(unpack(info, value, &info_class, err));
    if (td_py_count(info[TRANSFORMS]))
        return td_fail(err, TD_INVALID_MODEL,
                       "its pieces went through the stream transform '%.*s', so they cannot be "
                       "read in place; save the checkpoint without _extensions",
                       TD_SHOW(td_py_text(td_py_item(info[TRANSFORMS], 0))));

    record r = {.start = index[START]};
    td_text path;
    uint64_t start[TD_MAX_RANK];
    if (r.start.kind != TD_PY_NONE)
        TD_TRY(td_read_sizes(start, &(size_t){0}, r.start, err));
    TD_TRY(read_name(&r.name, index[FQN], err));
    TD_TRY(read_name(&path, info[PATH], err));
    TD_TRY(td_read_size(&r.offset, info[OFFSET], err));
    TD_TRY(td_read_size(&r.length, info[LENGTH], err));
    r.path = path.data;
    td_buffer_append(&im->records, &r, sizeof r);
    /* A file that holds no tensor is still needed, or the save is not whole. */
    return td_builder_need(im->table, r.path, r.offset + r.length, err);
}

/* Megatron has saved some optimizer state as flattened ranges, under a shape that is not the
 * tensor's. It keeps a note for each such tensor. */
static td_status find_flattened(importer *im, td_py_run notes, td_error *err)
{
    for (size_t i = 0; i < notes.count; i += 2) {
        record r = {0};
        TD_TRY(read_name(&r.name, notes.values[i], err));
        if (td_py_pairs(notes.values[i + 1]).count)
            td_buffer_append(&im->flattened, &r, sizeof r);
    }
    td_buffer_sort(&im->flattened, sizeof(record), record_order);
    return td_buffer_check(&im->flattened, err);
}

/* ---- Tensors ---- */

/* A tensor that cannot be served gets a name that is not in the dtype table. */
static const char *dtype_of(const importer *im, td_text name, td_py properties)
{
    if (find_record(&im->flattened, name, (td_py){.kind = TD_PY_NONE}))
        return "megatron.flattened_range";
    td_py global = td_py_item(properties.node->state, 0);
    const td_torch_type *type = td_torch_type_of(global);
    if (type && strcmp(type->dtype, "F4") != 0) /* its offsets count pairs of values */
        return type->dtype;
    return td_starts_with(td_py_text(global).data, "torch.") ? global.text : "torch.unknown";
}

static td_status add_chunk(importer *im, td_tensor_spec whole, td_py chunk, td_error *err)
{
    td_py fields[MAX_ATTRIBUTES];
    uint64_t start[TD_MAX_RANK], shape[TD_MAX_RANK];
    size_t start_count;
    td_tensor_spec spec = whole;
    spec.shape = shape;
    TD_TRY(unpack(fields, chunk, &chunk_class, err));
    TD_TRY(td_read_sizes(start, &start_count, fields[OFFSETS], err));
    TD_TRY(td_read_sizes(shape, &spec.rank, fields[SIZES], err));
    if (spec.rank != whole.rank || start_count != whole.rank)
        return td_fail(err, TD_INVALID_MODEL,
                       "it has %zu axes, but a piece has %zu offsets and %zu sizes, as a flattened "
                       "range does" CONSOLIDATE,
                       whole.rank, start_count, spec.rank);

    const record *r =
        find_record(&im->records, (td_text){spec.name, spec.name_length}, fields[OFFSETS]);
    if (!r)
        return td_fail(err, TD_INVALID_MODEL,
                       "no file is named for one of its pieces; save the checkpoint again");
    spec.file = r->path;
    spec.offset = r->offset;
    return td_builder_add_piece(im->table, &spec, start, whole.shape, r->length, err);
}

static td_status add_tensor(importer *im, td_text name, td_py value, td_error *err)
{
    td_py fields[MAX_ATTRIBUTES];
    uint64_t shape[TD_MAX_RANK];
    td_tensor_spec whole = {sizeof whole, TD_TENSOR_UNSIZED, name.data, name.length,
                            .shape = shape};
    TD_TRY(unpack(fields, value, &tensor_class, err));
    TD_TRY(td_read_sizes(shape, &whole.rank, fields[SIZE], err));
    if (!is_instance(fields[PROPERTIES], "TensorProperties") || !td_py_count(fields[CHUNKS]))
        return td_fail(err, TD_INVALID_MODEL, "it has no properties or no pieces" TD_CORRUPT);
    whole.dtype = dtype_of(im, name, fields[PROPERTIES]);
    for (size_t i = 0; i < td_py_count(fields[CHUNKS]); i++)
        TD_TRY(add_chunk(im, whole, td_py_item(fields[CHUNKS], i), err));
    return TD_OK;
}

static td_status add_tensors(importer *im, td_py root, td_error *err)
{
    td_py fields[MAX_ATTRIBUTES];
    TD_TRY(unpack(fields, root, &metadata_class, err));
    td_text version = td_py_text(fields[VERSION]); /* absent in older files */
    if (fields[VERSION].kind != TD_PY_NONE && !td_starts_with(version.data, "1."))
        return td_fail(err, TD_INVALID_MODEL,
                       "its version is '%.*s', and tensord reads version 1" CONSOLIDATE,
                       TD_SHOW(version));
    TD_TRY(find_flattened(im, td_py_pairs(fields[MEGATRON]), err));

    td_py_run storage = td_py_pairs(fields[STORAGE]), items = td_py_pairs(fields[TENSORS]);
    if (storage.count / 2 > TD_MAX_TENSORS)
        return td_fail_limit(err, "pieces", TD_MAX_TENSORS);
    for (size_t i = 0; i < storage.count; i += 2)
        TD_TRY(read_record(im, storage.values[i], storage.values[i + 1], err));
    TD_TRY(td_buffer_check(&im->records, err));
    td_buffer_sort(&im->records, sizeof(record), record_order);

    for (size_t i = 0; i < items.count; i += 2) {
        td_text name;
        TD_TRY(read_name(&name, items.values[i], err));
        if (!is_instance(items.values[i + 1], "BytesStorageMetadata") &&
            add_tensor(im, name, items.values[i + 1], err) != TD_OK)
            return td_error_context(err, "item '%.*s'", TD_SHOW(name));
    }
    return TD_OK;
}

/* The table lies above the pickle in the heap, so freeing that returns nothing to the system. */
static void release(td_pickles *pickles)
{
    bool is_large = pickles->arena_bytes > LARGE_PICKLE_BYTES;
    td_pickles_free(pickles);
#ifdef __GLIBC__
    if (is_large)
        malloc_trim(0);
#endif
    (void)is_large;
}

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    if ((uint8_t)td_cursor_peek(in, 1).data[0] != PROTO)
        return td_fail(err, TD_INVALID_MODEL,
                       "it is not the pickle that torch.distributed.checkpoint writes; copy it "
                       "again");
    importer im = {.table = table};
    td_pickles pickles = {0};
    td_py root;
    td_status status = td_pickle_read(&root, &pickles, in, err);
    if (status == TD_OK)
        status = add_tensors(&im, root, err);
    table->table->holds_pieces = true;
    table->table->header_memory = 1; /* it has no metadata, so it is never read again */
    td_buffer_free(&im.records);
    td_buffer_free(&im.flattened);
    release(&pickles);
    return status;
}

const td_importer td_distributed_importer = {.abi = TD_PLUGIN_ABI,
                                             .struct_size = sizeof(td_importer),
                                             .format = "pytorch",
                                             .read_table = read_table};
