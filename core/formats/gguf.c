/* GGUF, versions 1 to 3, in either byte order:
 *
 *   | "GGUF" | u32 version | tensor count | key count | keys | tensors | padding | data |
 *
 *   key      | name | u32 type | value |
 *   tensor   | name | u32 ndim | shape, innermost first | u32 type | u64 offset in data |
 *   name     | length | bytes |
 *
 * Counts, lengths and extents are u32 in version 1, and u64 since. */
#include <stdio.h>

#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/limits.h"
#include "core/formats/registry.h"
#include "kernels/dtype.h"
#include "kernels/number.h"

enum value_type { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, TYPE_COUNT };

/* The size of a value of each type; for a string or an array, the minimum. */
static const uint8_t value_bytes[TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 4, 8, 8, 8, 8};

enum { DEFAULT_ALIGNMENT = 32, MAX_KEY_BYTES = 65535, MIN_KEY_BYTES = 9, MIN_TENSOR_BYTES = 20 };

typedef struct header {
    td_cursor *in;
    uint32_t version;
    uint64_t tensor_count, key_count;
    uint64_t alignment, split_index, split_count, split_tensors;
    bool is_ollamas_gpt_oss;
    json_t *true_shapes; /* tensor name -> a string of uint64_t; NULL while metadata is read */
} header;

/* ggml has retired this number. */
enum { OLLAMA_MXFP4_ID = 4 };

/* ComfyUI stores a tensor in other rows if its own are not whole blocks, or it has over 4 axes. */
static const char true_shape_key[] = "comfy.gguf.orig_shape.";

static bool recognises(td_text head)
{
    return head.length >= 4 && (!memcmp(head.data, "GGUF", 4) || !memcmp(head.data, "FUGG", 4));
}

static uint64_t read_count(const header *h)
{
    return h->version == 1 ? td_take_u32(h->in) : td_take_u64(h->in);
}

static td_status check_count(const header *h, uint64_t count, unsigned smallest, const char *what,
                             td_error *err)
{
    if (count <= td_remaining(h->in) / smallest)
        return TD_OK;
    return td_fail(err, TD_INVALID_MODEL,
                   "the file is truncated or corrupt: %" PRIu64 " %s cannot fit in its %" PRIu64
                   " bytes; download it again",
                   count, what, td_cursor_size(h->in));
}

static td_status read_preamble(header *h, td_cursor *in, td_error *err)
{
    *h = (header){.in = in, .alignment = DEFAULT_ALIGNMENT};
    if (!recognises(td_cursor_peek(in, 4)))
        return td_fail(
            err, TD_INVALID_MODEL,
            "this is not a GGUF file: it lacks the magic bytes; wait for the download to "
            "finish, or download it again");
    td_skip(in, 4);
    h->version = td_take_u32(in);
    if ((h->version & 0xFFFF) == 0) { /* the only sign of a big-endian file */
        h->version = __builtin_bswap32(h->version);
        td_cursor_set_big_endian(in, true);
    }
    if (h->version < 1 || h->version > 3)
        return td_fail(err, TD_INVALID_MODEL,
                       "GGUF version %" PRIu32 " is unknown: 1 to 3 are read; update tensord, or "
                       "download the file again",
                       h->version);
    h->tensor_count = read_count(h);
    h->key_count = read_count(h);
    TD_TRY(check_count(h, h->tensor_count, MIN_TENSOR_BYTES, "tensors", err));
    TD_TRY(check_count(h, h->key_count, MIN_KEY_BYTES, "keys", err));
    if (h->tensor_count > TD_MAX_TENSORS)
        return td_fail_limit(err, "tensors in a file", TD_MAX_TENSORS);
    if (h->key_count > TD_MAX_METADATA_KEYS)
        return td_fail_limit(err, "metadata keys", TD_MAX_METADATA_KEYS);
    return td_cursor_check(in, err);
}

static uint64_t read_bits(td_cursor *in, uint32_t type)
{
    switch (value_bytes[type]) {
    case 1:
        return td_take_u8(in);
    case 2:
        return td_take_u16(in);
    case 4:
        return td_take_u32(in);
    default:
        return td_take_u64(in);
    }
}

static bool is_signed(uint32_t type)
{
    return type == I8 || type == I16 || type == I32 || type == I64;
}

static bool is_integer(uint32_t type)
{
    return type <= I32 || type == U64 || type == I64;
}

static void report_number(td_meta *out, uint64_t bits, uint32_t type)
{
    unsigned spare = 64 - 8u * value_bytes[type];
    if (type == F32)
        td_meta_float(out, (double)td_float_of((uint32_t)bits));
    else if (type == F64)
        td_meta_float(out, td_load_f64(&bits));
    else if (type == BOOL)
        td_meta_bool(out, bits != 0);
    else if (is_signed(type))
        td_meta_int(out, (int64_t)(bits << spare) >> spare);
    else
        td_meta_uint(out, bits);
}

static td_status check_type(uint32_t type, td_error *err)
{
    if (type < TYPE_COUNT)
        return TD_OK;
    return td_fail(err, TD_INVALID_MODEL, "a key has the unknown value type %" PRIu32 TD_CORRUPT,
                   type);
}

static td_status read_value(td_meta *out, const header *h, uint32_t type, int depth, td_error *err);

static td_status read_array(td_meta *out, const header *h, int depth, td_error *err)
{
    uint32_t type = td_take_u32(h->in);
    uint64_t count = read_count(h);
    TD_TRY(check_type(type, err));
    TD_TRY(check_count(h, count, value_bytes[type], "array items", err));
    if (count > TD_MAX_HEADER_BYTES / value_bytes[type])
        return td_fail_limit(err, "bytes of header", TD_MAX_HEADER_BYTES);
    if (depth == TD_MAX_NESTING)
        return td_fail_limit(err, "levels of nesting", TD_MAX_NESTING);

    if (!out && type != STRING && type != ARRAY) {
        td_skip(h->in, count * value_bytes[type]);
        return TD_OK;
    }
    td_meta_begin_list(out);
    for (uint64_t i = 0; i < count; i++)
        TD_TRY(read_value(out, h, type, depth + 1, err));
    td_meta_end(out);
    return TD_OK;
}

/* Skips the value when `out` is NULL. */
static td_status read_value(td_meta *out, const header *h, uint32_t type, int depth, td_error *err)
{
    if (type == ARRAY) {
        TD_TRY(read_array(out, h, depth, err));
    } else if (type != STRING) {
        report_number(out, read_bits(h->in, type), type);
    } else if (out) {
        uint64_t length = read_count(h);
        const char *text = td_take_bytes(h->in, length);
        td_meta_text(out, text, text ? length : 0);
    } else {
        td_skip(h->in, read_count(h));
    }
    if (td_tell(h->in) > TD_MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes of header", TD_MAX_HEADER_BYTES);
    return td_cursor_check(h->in, err);
}

/* Where to keep the value of a key that says how the file is laid out; NULL for other keys. */
static uint64_t *layout_field(header *h, td_text key)
{
    return td_text_is(key, "general.alignment")     ? &h->alignment
           : td_text_is(key, "split.no")            ? &h->split_index
           : td_text_is(key, "split.count")         ? &h->split_count
           : td_text_is(key, "split.tensors.count") ? &h->split_tensors
                                                    : NULL;
}

/* These two look at a value and then go back to its start. They pass over one that is malformed. */

static void peek_architecture(header *h)
{
    uint64_t start = td_tell(h->in);
    char name[16];
    if (td_take_u32(h->in) == STRING) {
        td_text text = {name, read_count(h)};
        td_take_into(h->in, name, td_min(text.length, sizeof name));
        h->is_ollamas_gpt_oss = td_text_is(text, "gptoss") || td_text_is(text, "gpt-oss");
    }
    td_seek(h->in, start);
}

static td_status peek_true_shape(header *h, td_text tensor, td_error *err)
{
    char name[TD_MAX_NAME_BYTES + 1];
    snprintf(name, sizeof name, "%.*s", (int)tensor.length, tensor.data);
    uint64_t start = td_tell(h->in), shape[TD_MAX_RANK];
    uint32_t type = td_take_u32(h->in) == ARRAY ? td_take_u32(h->in) : TYPE_COUNT;
    uint64_t ndim = is_integer(type) ? read_count(h) : UINT64_MAX;
    for (size_t axis = 0; ndim <= TD_MAX_RANK && axis < ndim; axis++)
        shape[axis] = read_bits(h->in, type);
    td_seek(h->in, start);
    if (ndim > TD_MAX_RANK)
        return TD_OK;
    json_t *value = json_stringn_nocheck((const char *)shape, ndim * sizeof *shape);
    return json_object_set_new_nocheck(h->true_shapes, name, value) ? td_fail_memory(err) : TD_OK;
}

static td_status peek_value(header *h, td_text key, td_error *err)
{
    size_t skip = strlen(true_shape_key);
    if (td_text_starts_with(key, td_text_of(true_shape_key)))
        return peek_true_shape(h, (td_text){key.data + skip, key.length - skip}, err);
    if (td_text_is(key, "general.architecture"))
        peek_architecture(h);
    return TD_OK;
}

static td_status read_keys(td_meta *out, header *h, td_error *err)
{
    for (uint64_t i = 0; i < h->key_count; i++) {
        td_text key = {.length = read_count(h)};
        if (key.length > MAX_KEY_BYTES)
            return td_fail_limit(err, "bytes in a key", MAX_KEY_BYTES);
        key.data = td_take_bytes(h->in, key.length);
        if (!key.data)
            return td_cursor_check(h->in, err);
        td_meta_key(out, key.data, key.length);
        uint64_t *field = layout_field(h, key);
        if (h->true_shapes)
            TD_TRY(peek_value(h, key, err));

        uint32_t type = td_take_u32(h->in);
        TD_TRY(check_type(type, err));
        if (!field)
            TD_TRY(read_value(out, h, type, 0, err));
        else if (is_integer(type))
            report_number(out, *field = read_bits(h->in, type), type);
        else
            return td_fail(err, TD_INVALID_MODEL,
                           "its alignment or a split.* key is not an integer" TD_CORRUPT);
    }
    return td_cursor_check(h->in, err);
}

static td_status restore_shape(td_builder *table, const header *h, td_error *err)
{
    const json_t *value = json_object_get(h->true_shapes, td_builder_last(table)->name);
    uint64_t shape[TD_MAX_RANK];
    if (!value)
        return TD_OK;
    memcpy(shape, json_string_value(value), json_string_length(value));
    return td_builder_reshape(table, shape, json_string_length(value) / sizeof *shape, err);
}

static td_status read_tensor(td_builder *table, const header *h, td_error *err)
{
    char name[TD_MAX_NAME_BYTES], unknown_type[32];
    uint64_t shape[TD_MAX_RANK];
    td_tensor_spec spec = {.struct_size = sizeof spec, .name = name, .shape = shape};
    spec.flags = TD_TENSOR_UNSIZED | (h->in->big_endian ? TD_TENSOR_BIG_ENDIAN : 0);

    spec.name_length = read_count(h);
    if (spec.name_length > sizeof name)
        return td_fail_limit(err, "bytes in a tensor name", TD_MAX_NAME_BYTES);
    td_take_into(h->in, name, spec.name_length);
    spec.rank = td_take_u32(h->in);
    if (spec.rank > TD_MAX_RANK)
        return td_fail_limit(err, "axes in a tensor", TD_MAX_RANK);
    for (size_t axis = spec.rank; axis-- > 0;) /* stored innermost first */
        shape[axis] = read_count(h);
    uint32_t type_id = td_take_u32(h->in);
    spec.offset = td_take_u64(h->in);
    TD_TRY(td_cursor_check(h->in, err));

    td_dtype dtype = type_id == OLLAMA_MXFP4_ID && h->is_ollamas_gpt_oss
                         ? TD_MXFP4_OLLAMA
                         : td_dtype_by_ggml_id(type_id);
    snprintf(unknown_type, sizeof unknown_type, "GGML_TYPE_%" PRIu32, type_id);
    spec.dtype = dtype == TD_DTYPE_UNKNOWN ? unknown_type : td_dtypes[dtype].name;
    if (spec.offset % h->alignment != 0)
        return td_fail(err, TD_INVALID_MODEL,
                       "tensor '%.*s' is not at a multiple of the alignment %" PRIu64 TD_CORRUPT,
                       TD_SHOW(((td_text){name, spec.name_length})), h->alignment);
    TD_TRY(td_builder_add(table, &spec, err));
    return restore_shape(table, h, err);
}

static td_status read_keys_and_tensors(td_builder *table, header *h, td_error *err)
{
    TD_TRY(read_keys(NULL, h, err));
    /* The specification asks for a multiple of 8, and ggml for a power of two. Either will do. */
    if (!h->alignment || h->alignment > INT32_MAX ||
        (h->alignment % 8 != 0 && (h->alignment & (h->alignment - 1)) != 0))
        return td_fail(err, TD_INVALID_MODEL, "its alignment %" PRIu64 " is impossible" TD_CORRUPT,
                       h->alignment);
    if (h->split_count > TD_MAX_FILES || (h->split_count && h->split_index >= h->split_count))
        return td_fail(err, TD_INVALID_MODEL,
                       "its split.no or split.count is impossible" TD_CORRUPT);

    for (uint64_t i = 0; i < h->tensor_count; i++)
        TD_TRY(read_tensor(table, h, err));
    td_builder_set_data_start(table, td_ceil_div(td_tell(h->in), h->alignment) * h->alignment);
    td_builder_set_version(table, h->version);
    td_builder_set_alignment(table, (uint32_t)h->alignment);
    td_builder_set_split(table, (uint32_t)h->split_index, (uint32_t)h->split_count,
                         h->split_tensors);
    td_builder_forbid_overlap(table);
    table->may_have_foreign_blocks = true;
    return TD_OK;
}

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    header h;
    TD_TRY(read_preamble(&h, in, err));
    h.true_shapes = json_object();
    td_status status = h.true_shapes ? read_keys_and_tensors(table, &h, err) : td_fail_memory(err);
    json_decref(h.true_shapes);
    return status;
}

static td_status read_metadata(td_meta *out, td_cursor *in, td_error *err)
{
    header h;
    TD_TRY(read_preamble(&h, in, err));
    return read_keys(out, &h, err);
}

const td_format td_format_gguf = {
    .importer = {.abi = TD_PLUGIN_ABI,
                 .struct_size = sizeof(td_importer),
                 .format = "gguf",
                 .read_table = read_table,
                 .read_metadata = read_metadata},
    .recognises = recognises,
    .names = (const char *const[]){"*.gguf", NULL},
    .ends_with_tensors = true,
};
