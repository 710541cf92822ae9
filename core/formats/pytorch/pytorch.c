/* PyTorch checkpoints: what torch.save writes, in either container, and TorchScript archives. */
#include <jansson.h>
#include <stdio.h>

#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/limits.h"
#include "core/formats/pytorch/checkpoint.h"
#include "core/formats/pytorch/qtensor.h"
#include "core/formats/pytorch/tree.h"
#include "core/formats/pytorch/types.h"
#include "core/formats/registry.h"
#include "kernels/number.h"

/* ---- Tensors: from the calls that would rebuild them to their places in the file ---- */

/* The arguments of _rebuild_tensor, of its later versions and of _rebuild_qtensor. */
enum { STORAGE, OFFSET, SHAPE, STRIDES, QUANTIZER, V2_FLAGS = 6, V3_DTYPE = 6, V3_FLAGS = 7 };

/* So that a code of one byte, less the zero point, fits an int. */
enum { MAX_ZERO_POINT = INT32_MAX - UINT8_MAX };

typedef struct tensor_reporter {
    td_builder *table;
    td_checkpoint *checkpoint;
    const char *folder;
    json_t *named; /* name -> the address of the tensor's arguments */
    td_buffer name;
    uint64_t name_bytes, collisions;
} tensor_reporter;

typedef struct tensor {
    td_tensor_spec spec;
    uint64_t shape[TD_MAX_RANK], strides[TD_MAX_RANK];
    const td_zip_member *storage; /* NULL for a tensor that is listed but not served */
    uint64_t skip;
    char dtype[64];
    bool is_quantized; /* its storage holds codes */
    td_qtensor quantizer;
} tensor;

/* The "torch." keeps every such name out of the dtype table. */
static void mark_unserved(tensor *t, const char *what)
{
    snprintf(t->dtype, sizeof t->dtype, "%s%.50s", td_starts_with(what, "torch.") ? "" : "torch.",
             what);
    t->spec.dtype = t->dtype;
    t->storage = NULL;
}

/* A flag such as "conj" or "neg" says that the values are not the stored ones; NULL without any. */
static const char *pending_operation(td_py flags)
{
    td_py_run pairs = td_py_pairs(flags);
    for (size_t i = 0; i < td_min(pairs.count, TD_MAX_RANK); i += 2)
        if (pairs.values[i + 1].kind != TD_PY_BOOL || pairs.values[i + 1].integer)
            return td_py_text(pairs.values[i]).data;
    return NULL;
}

/* PyTorch counts pairs of F4 values, and safetensors the values. */
static bool unpair(tensor *t)
{
    uint64_t expected = 1;
    for (size_t axis = t->spec.rank; axis-- > 0; expected *= t->shape[axis])
        if (t->shape[axis] > 1 && t->strides[axis] != expected)
            return false;
    if (!t->spec.rank)
        return false;
    for (size_t axis = 0; axis < t->spec.rank; axis++)
        t->strides[axis] *= 2;
    t->shape[t->spec.rank - 1] *= 2;
    t->strides[t->spec.rank - 1] = 1;
    return true;
}

static td_status place(tensor *t, tensor_reporter *r, td_py id, td_py type_name, uint64_t offset,
                       td_error *err)
{
    if (strcmp(td_py_maker(id), "torch.storage._load_from_bytes") == 0)
        return td_fail(err, TD_INVALID_MODEL,
                       "it was written by pickle.dump, which buries the data in the pickle; load "
                       "it in Python and save it with torch.save");
    if (!td_is_storage(id))
        return td_fail(err, TD_INVALID_MODEL, "it has no storage" TD_CORRUPT);
    const td_torch_type *type = td_torch_type_of(type_name);
    if (!type || td_starts_with(type->dtype, "torch.") != t->is_quantized ||
        (strcmp(type->dtype, "F4") == 0 && !unpair(t))) {
        mark_unserved(t, type ? type->name : td_py_text(type_name).data);
        return TD_OK;
    }
    t->spec.dtype = type->dtype;

    uint64_t view_offset = 0;
    td_py view = td_py_item(id, TD_ID_VIEW);
    if (view.kind != TD_PY_NONE)
        TD_TRY(td_read_size(&view_offset, td_py_item(view, 1), err));
    if (!td_mul_size(&t->skip, offset + view_offset, type->bytes))
        return td_fail(err, TD_INVALID_MODEL, "its offset overflows" TD_CORRUPT);
    return td_checkpoint_storage(&t->storage, r->checkpoint, r->folder,
                                 td_py_text(td_py_item(id, TD_ID_KEY)), err);
}

static td_status describe_storage(tensor *t, tensor_reporter *r, td_py id, td_error *err)
{
    td_py view = td_py_item(id, TD_ID_VIEW);
    t->spec.rank = t->strides[0] = 1;
    TD_TRY(td_read_size(t->shape,
                        view.kind == TD_PY_NONE ? td_py_item(id, TD_ID_COUNT) : td_py_item(view, 2),
                        err));
    return place(t, r, id, td_py_item(id, TD_ID_CLASS), 0, err);
}

static td_status describe_strided(tensor *t, tensor_reporter *r, td_py arguments, bool is_v3,
                                  td_error *err)
{
    uint64_t offset;
    size_t stride_count;
    TD_TRY(td_read_size(&offset, td_py_item(arguments, OFFSET), err));
    TD_TRY(td_read_sizes(t->shape, &t->spec.rank, td_py_item(arguments, SHAPE), err));
    TD_TRY(td_read_sizes(t->strides, &stride_count, td_py_item(arguments, STRIDES), err));
    if (stride_count != t->spec.rank)
        return td_fail(err, TD_INVALID_MODEL, "it has %zu %s but %zu stride%s" TD_CORRUPT,
                       t->spec.rank, t->spec.rank == 1 ? "axis" : "axes", stride_count,
                       td_plural(stride_count));

    const char *operation = pending_operation(td_py_item(arguments, is_v3 ? V3_FLAGS : V2_FLAGS));
    if (operation) {
        mark_unserved(t, operation);
        return TD_OK;
    }
    td_py id = td_py_item(arguments, STORAGE);
    return place(t, r, id, is_v3 ? td_py_item(arguments, V3_DTYPE) : td_py_item(id, TD_ID_CLASS),
                 offset, err);
}

/* Finds the scales or the zero points of a tensor's channels, unless they cannot be read in place.
 */
static td_status find_channels(td_qtensor_list *list, tensor_reporter *r, td_py value,
                               uint64_t count, td_error *err)
{
    tensor t = {.spec.shape = t.shape};
    if (strcmp(td_py_maker(value), "torch._utils._rebuild_tensor_v2") != 0)
        return TD_OK;
    TD_TRY(describe_strided(&t, r, value.node->arguments, false, err));
    if (!t.storage || t.storage->method != TD_ZIP_STORED || t.spec.rank != 1 ||
        t.shape[0] != count || (count > 1 && t.strides[0] != 1))
        return TD_OK;
    td_dtype dtype = td_dtype_by_name(t.spec.dtype);
    if (t.skip <= t.storage->bytes &&
        count <= (t.storage->bytes - t.skip) / td_dtypes[dtype].block_bytes)
        *list = (td_qtensor_list){t.storage->offset + t.skip, dtype};
    return TD_OK;
}

/* The quantizer is (scheme, scale, zero point), or (scheme, scales, zero points, axis). */
static td_status describe_quantized(tensor *t, tensor_reporter *r, td_py arguments, td_error *err)
{
    t->is_quantized = true;
    TD_TRY(describe_strided(t, r, arguments, false, err));
    if (!t->storage)
        return TD_OK;
    td_qtensor *q = &t->quantizer;
    td_py quantizer = td_py_item(arguments, QUANTIZER), scale = td_py_item(quantizer, 1);
    td_py zero = td_py_item(quantizer, 2), axis = td_py_item(quantizer, 3);
    const char *scheme = td_py_text(td_py_item(quantizer, 0)).data;
    bool is_known = strcmp(scheme, "torch.per_tensor_affine") == 0 && scale.kind == TD_PY_FLOAT &&
                    zero.kind == TD_PY_INT && zero.integer > -MAX_ZERO_POINT &&
                    zero.integer < MAX_ZERO_POINT;
    if (is_known) {
        *q = (td_qtensor){.scale = scale.real, .zero = (int)zero.integer};
    } else if (td_matches_any(scheme,
                              "torch.per_channel_affine torch.per_channel_affine_float_qparams") &&
               axis.kind == TD_PY_INT && (uint64_t)axis.integer < t->spec.rank) {
        *q = (td_qtensor){.has_channels = true, .axis = (size_t)axis.integer};
        TD_TRY(find_channels(&q->scales, r, scale, t->shape[q->axis], err));
        TD_TRY(find_channels(&q->zeros, r, zero, t->shape[q->axis], err));
        is_known = true;
    }
    t->spec.strides = t->strides;
    if (is_known && t->storage->method == TD_ZIP_STORED && !r->checkpoint->big_endian &&
        td_qtensor_plan(q, &t->spec, t->storage, t->skip))
        return TD_OK;
    t->spec.strides = NULL;
    mark_unserved(t, t->spec.dtype);
    return TD_OK;
}

/* Tensors that are not dense, such as sparse ones. They have a shape only if the call gives one. */
static td_status describe_other(tensor *t, td_rebuild call, td_error *err)
{
    td_py shape = {.kind = TD_PY_NONE};
    if (strcmp(call.function, "sparse_tensor") == 0) {
        td_py parts = td_py_item(call.arguments, 1), third = td_py_item(parts, 2);
        bool compressed = third.kind == TD_PY_OBJECT;
        shape = td_py_item(parts, compressed ? 3 : 2);
    } else if (strcmp(call.function, "meta_tensor_no_storage") == 0) {
        shape = td_py_item(call.arguments, 1);
    } else if (strcmp(call.function, "wrapper_subclass") == 0) {
        shape = td_py_item(call.arguments, 2);
    }
    mark_unserved(t, call.function);
    return shape.kind == TD_PY_NONE ? TD_OK : td_read_sizes(t->shape, &t->spec.rank, shape, err);
}

static td_status describe(tensor *t, tensor_reporter *r, td_rebuild call, td_error *err)
{
    if (!call.function)
        return describe_storage(t, r, call.arguments, err);
    bool is_v3 = strcmp(call.function, "tensor_v3") == 0;
    if (strcmp(call.function, "qtensor") == 0)
        return describe_quantized(t, r, call.arguments, err);
    if (is_v3 || strcmp(call.function, "tensor_v2") == 0 || strcmp(call.function, "tensor") == 0)
        return describe_strided(t, r, call.arguments, is_v3, err);
    return describe_other(t, call, err);
}

/* Keys such as "a.b" beside "a" and "b", or 1 beside "1", give one name to two tensors. Leaves the
 * name to use in r->name, or sets *is_repeat if this very tensor has it already. */
static td_status claim_name(bool *is_repeat, tensor_reporter *r, td_text name, td_rebuild call,
                            td_error *err)
{
    if (name.length > TD_MAX_NAME_BYTES)
        return td_fail_limit(err, "bytes in a tensor name", TD_MAX_NAME_BYTES);
    r->name_bytes += name.length;
    if (r->name_bytes > TD_MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes in all tensor names", TD_MAX_HEADER_BYTES);
    td_buffer_truncate(&r->name, 0);
    td_append_utf8(&r->name, name);

    json_int_t identity = td_py_has_node(call.arguments) ? (intptr_t)call.arguments.node : 0;
    const json_t *holder = json_object_get(r->named, td_buffer_text(&r->name));
    *is_repeat = holder && json_integer_value(holder) == identity &&
                 strlen(td_buffer_text(&r->name)) == r->name.length;
    if (*is_repeat)
        return TD_OK;
    if (holder) {
        td_buffer_printf(&r->name, "#%" PRIu64, ++r->collisions + 1);
        td_builder_warn(r->table,
                        "the keys of two tensors join to '%.*s'; the later one is served as '%.*s'",
                        TD_SHOW(name), TD_SHOW(td_text_in(&r->name)));
    }
    if (json_object_set_new_nocheck(r->named, td_buffer_text(&r->name), json_integer(identity)))
        return td_fail_memory(err);
    return td_buffer_check(&r->name, err);
}

static td_status report_tensor(td_tree *tree, td_text name, td_rebuild call, td_error *err)
{
    tensor_reporter *r = tree->context;
    bool is_repeat = false;
    TD_TRY(
        claim_name(&is_repeat, r, name.data ? name : td_cursor_stem(r->checkpoint->in), call, err));
    if (is_repeat)
        return TD_OK;

    tensor t = {.spec = {.struct_size = sizeof t.spec,
                         .name = td_buffer_text(&r->name),
                         .name_length = r->name.length,
                         .shape = t.shape}};
    if (describe(&t, r, call, err) != TD_OK)
        return td_error_context(err, "tensor '%.*s'", TD_SHOW(td_text_in(&r->name)));
    if (!t.storage) {
        t.spec.flags = TD_TENSOR_STAGED; /* no run of the file holds its values */
        return td_builder_add(r->table, &t.spec, err);
    }
    if (t.is_quantized)
        return td_builder_add(r->table, &t.spec, err);
    t.spec.strides = t.strides;
    t.spec.flags = r->checkpoint->big_endian ? TD_TENSOR_BIG_ENDIAN : 0;
    return td_zip_add_tensor(r->table, t.spec, t.storage, t.skip, err);
}

static td_status report_tensors(td_builder *table, td_checkpoint *checkpoint, td_error *err)
{
    if (checkpoint->fails_crc)
        td_builder_warn(table, "its pickle fails the CRC check, so names and shapes may be wrong; "
                               "download it again");
    table->may_stride_packed = true;
    tensor_reporter r = {table, checkpoint, "data/", .named = json_object()};
    td_tree tree = {.on_tensor = report_tensor, .context = &r};
    td_status status = r.named
                           ? td_tree_walk(&tree, &checkpoint->pickles, NULL, checkpoint->root, err)
                           : td_fail_memory(err);
    r.folder = "constants/";
    if (status == TD_OK)
        status = td_tree_walk(&tree, &checkpoint->pickles, "constants", checkpoint->constants, err);
    if (tree.numpy_arrays)
        td_builder_warn(
            table,
            "its pickle has %zu NumPy array%s; arrays are served only if they are saved as tensors",
            tree.numpy_arrays, td_plural(tree.numpy_arrays));
    json_decref(r.named);
    td_buffer_free(&r.name);
    return status;
}

/* ---- Metadata: all other values, named by their keys as tensors are ---- */

enum { MAX_SCALAR_BYTES = 8 };

typedef struct meta_reporter {
    td_meta *out;
    td_tree tree;
    td_buffer text;
    size_t depth;
} meta_reporter;

/* Returns how many there are, or 0 for too many. Protocol 2 spells bytes as Latin-1 text. */
static size_t read_scalar_bytes(uint8_t dst[MAX_SCALAR_BYTES], td_py value)
{
    bool spelled = strcmp(td_py_maker(value), "_codecs.encode") == 0;
    td_text text = td_py_text(spelled ? td_py_argument(value, 0) : value);
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++) {
        if (count == MAX_SCALAR_BYTES)
            return 0;
        uint8_t byte = (uint8_t)text.data[i];
        if (spelled && byte >= 0x80)
            byte = (uint8_t)(byte << 6 | (text.data[++i] & 0x3F));
        dst[count++] = byte;
    }
    return count;
}

/* Losses and scores are often NumPy scalars: scalar(dtype("f8"), bytes). */
static bool report_numpy_scalar(td_meta *out, td_py value)
{
    td_py dtype = td_py_argument(value, 0);
    if (!td_ends_with(td_py_maker(value), ".multiarray.scalar") || dtype.kind != TD_PY_OBJECT ||
        td_text_is(td_py_text(td_py_item(dtype.node->state, 1)), ">"))
        return false;
    uint8_t bytes[MAX_SCALAR_BYTES] = {0};
    size_t size = read_scalar_bytes(bytes, td_py_argument(value, 1)), spare = 64 - 8 * size;
    char kind = td_py_text(td_py_argument(dtype, 0)).data[0];
    uint64_t bits = td_load_u64(bytes);
    if (kind == 'f' && (size == 4 || size == 8))
        td_meta_float(out, size == 4 ? (double)td_float_of((uint32_t)bits) : td_load_f64(bytes));
    else if (kind == 'i' && size)
        td_meta_int(out, (int64_t)(bits << spare) >> spare);
    else if (kind == 'u' && size)
        td_meta_uint(out, bits);
    else if (kind == 'b' && size)
        td_meta_bool(out, bits != 0);
    else
        return false;
    return true;
}

static td_status report_value(meta_reporter *r, td_py value, td_error *err);

static td_status report_list(meta_reporter *r, td_py list, td_error *err)
{
    td_meta_begin_list(r->out);
    for (size_t i = 0; i < td_py_count(list); i++)
        TD_TRY(report_value(r, td_py_item(list, i), err));
    td_meta_end(r->out);
    return TD_OK;
}

static td_status report_map(meta_reporter *r, td_py_run pairs, td_error *err)
{
    td_meta_begin_map(r->out);
    for (size_t i = 0; i < pairs.count; i += 2) {
        td_buffer_truncate(&r->text, 0);
        td_append_key(&r->text, pairs.values[i], i / 2);
        td_meta_key(r->out, r->text.data, r->text.length);
        TD_TRY(report_value(r, pairs.values[i + 1], err));
    }
    td_meta_end(r->out);
    return TD_OK;
}

static td_status report_node(meta_reporter *r, td_py value, td_error *err)
{
    const td_py_node *node = value.node;
    if (value.kind == TD_PY_DICT || node->pairs.count ||
        strcmp(td_py_maker(value), "collections.OrderedDict") == 0)
        return report_map(r, node->pairs, err);
    if (value.kind == TD_PY_LIST || node->items.count)
        return report_list(r, value, err);
    if (td_py_pairs(node->state).count)
        return report_map(r, td_py_pairs(node->state), err);
    if (td_py_count(node->arguments) == 1) /* a set, an enum, a device */
        return report_value(r, td_py_argument(value, 0), err);
    if (report_numpy_scalar(r->out, value))
        return TD_OK;
    td_buffer_truncate(&r->text, 0);
    td_buffer_printf(&r->text, "<%.200s>", td_py_maker(value));
    td_meta_text(r->out, r->text.data, r->text.length);
    return TD_OK;
}

static void report_atom(td_meta *out, td_py value)
{
    if (value.kind == TD_PY_BOOL)
        td_meta_bool(out, value.integer != 0);
    else if (value.kind == TD_PY_INT)
        td_meta_int(out, value.integer);
    else if (value.kind == TD_PY_FLOAT)
        td_meta_float(out, value.real);
    else if (td_py_has_text(value))
        td_meta_text(out, value.text, value.length);
    else
        td_meta_null(out);
}

/* A reference to a container from within itself is reported as null. */
static td_status report_value(meta_reporter *r, td_py value, td_error *err)
{
    TD_TRY(td_tree_step(&r->tree, err));
    if (!td_py_has_node(value) || value.node->entered) {
        report_atom(r->out, value);
        return TD_OK;
    }
    if (r->depth == TD_MAX_NESTING)
        return td_fail_limit(err, "levels of nesting", TD_MAX_NESTING);
    value.node->entered = true;
    r->depth++;
    TD_TRY(report_node(r, value, err));
    r->depth--;
    value.node->entered = false;
    return td_buffer_check(&r->text, err);
}

static td_status report_entry(td_tree *tree, td_text name, td_py value, td_error *err)
{
    meta_reporter *r = tree->context;
    if (!name.data)
        return TD_OK;
    td_meta_key(r->out, name.data, td_min(name.length, TD_MAX_NAME_BYTES));
    return report_value(r, value, err);
}

static td_status report_metadata(td_meta *out, td_checkpoint *checkpoint, td_error *err)
{
    meta_reporter r = {.out = out, .tree.context = &r};
    TD_TRY(td_tree_walk(&r.tree, &checkpoint->pickles, NULL, checkpoint->root, err));
    r.tree.on_plain = report_entry;
    td_status status = td_tree_walk(&r.tree, &checkpoint->pickles, NULL, checkpoint->root, err);
    td_buffer_free(&r.text);
    return status;
}

/* ---- The importer ---- */

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    td_checkpoint checkpoint;
    td_status status = td_checkpoint_read(&checkpoint, in, err);
    if (status == TD_OK)
        status = report_tensors(table, &checkpoint, err);
    table->model_end = checkpoint.legacy_end;
    /* Twice its objects, for the unpickler's memo and stack and for the metadata's text. */
    table->table->header_memory = 2 * (checkpoint.pickles.arena.bytes + checkpoint.zip.arena.bytes +
                                       checkpoint.zip.members.length);
    td_checkpoint_free(&checkpoint);
    return status;
}

static td_status read_metadata(td_meta *out, td_cursor *in, td_error *err)
{
    td_checkpoint checkpoint;
    td_status status = td_checkpoint_read(&checkpoint, in, err);
    if (status == TD_OK)
        status = report_metadata(out, &checkpoint, err);
    td_checkpoint_free(&checkpoint);
    return status;
}

const td_format td_format_pytorch = {
    .importer = {.abi = TD_PLUGIN_ABI,
                 .struct_size = sizeof(td_importer),
                 .format = "pytorch",
                 .read_table = read_table,
                 .read_metadata = read_metadata,
                 .stream_open = td_zip_stream_open,
                 .stream_read = td_zip_stream_read,
                 .stream_close = td_zip_stream_close,
                 .read_values = td_qtensor_read_values},
    .recognises = td_checkpoint_recognises,
    .recognises_zip = td_checkpoint_recognises_zip,
    /* Any program may write a .bin, so only the names that Hugging Face gives weights count. */
    .names = (const char *const[]){"*.pt", "*.pth", "*.pth.tar", "*.ckpt", "*pytorch_model*.bin",
                                   "adapter_model*.bin", "pytorch_lora_weights*.bin",
                                   "learned_embeds*.bin", "ip-adapter*.bin", NULL},
};
