#include "core/formats/onnx/tensor.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "kernels/dtype.h"

enum tensor_field {
    DIMS = 1,
    DATA_TYPE = 2,
    SEGMENT = 3,
    FLOAT_DATA = 4,
    INT32_DATA = 5,
    INT64_DATA = 7,
    NAME = 8,
    RAW_DATA = 9,
    DOUBLE_DATA = 10,
    UINT64_DATA = 11,
    EXTERNAL_DATA = 13,
    DATA_LOCATION = 14,
};
enum sparse_field { SPARSE_VALUES = 1, SPARSE_DIMS = 3 };
enum entry_field { KEY = 1, VALUE = 2 };
enum { ATTRIBUTE_NAME = 1, STRING_TYPE = 8, EXTERNAL = 1 };

/* By TensorProto.DataType: the dtype, and the field that holds it when raw_data does not. */
static const struct {
    td_dtype dtype;
    enum tensor_field field;
} types[] = {
    [1] = {TD_F32, FLOAT_DATA},          [2] = {TD_U8, INT32_DATA},
    [3] = {TD_I8, INT32_DATA},           [4] = {TD_U16, INT32_DATA},
    [5] = {TD_I16, INT32_DATA},          [6] = {TD_I32, INT32_DATA},
    [7] = {TD_I64, INT64_DATA},          [9] = {TD_BOOL, INT32_DATA},
    [10] = {TD_F16, INT32_DATA},         [11] = {TD_F64, DOUBLE_DATA},
    [12] = {TD_U32, UINT64_DATA},        [13] = {TD_U64, UINT64_DATA},
    [14] = {TD_C64, FLOAT_DATA},         [15] = {TD_C128, DOUBLE_DATA},
    [16] = {TD_BF16, INT32_DATA},        [17] = {TD_F8_E4M3, INT32_DATA},
    [18] = {TD_F8_E4M3FNUZ, INT32_DATA}, [19] = {TD_F8_E5M2, INT32_DATA},
    [20] = {TD_F8_E5M2FNUZ, INT32_DATA}, [21] = {TD_U4, INT32_DATA},
    [22] = {TD_I4, INT32_DATA},          [23] = {TD_F4, INT32_DATA},
    [24] = {TD_F8_E8M0, INT32_DATA},     [25] = {TD_U2, INT32_DATA},
    [26] = {TD_I2, INT32_DATA},
};

/* The attributes of a Constant node that hold no TensorProto. */
static const struct literal {
    const char *attribute, *dtype;
    bool is_list;
    td_onnx_numbers numbers;
} literals[] = {
    {"value_float", "F32", false, {2, TD_WIRE_FIXED32, 4}},
    {"value_int", "I64", false, {3, TD_WIRE_VARINT, 8}},
    {"value_string", "STRING", false, {4, TD_WIRE_BYTES, 0}},
    {"value_floats", "F32", true, {7, TD_WIRE_FIXED32, 4}},
    {"value_ints", "I64", true, {8, TD_WIRE_VARINT, 8}},
    {"value_strings", "STRING", true, {9, TD_WIRE_BYTES, 0}},
};

/* The runs of one repeated field. A number that is not packed is a run of its own. */
typedef struct field_runs {
    uint64_t runs, bytes;
    td_span last;
} field_runs;

typedef struct tensor_proto {
    uint64_t dims[TD_MAX_RANK];
    size_t ndim;
    uint64_t data_type, data_location;
    bool is_segment;
    td_span name, raw_data, location, offset, length;
    field_runs typed[UINT64_DATA + 1];
} tensor_proto;

td_status td_onnx_keep_name(td_text *name, td_cursor *in, td_span span, td_arena *arena,
                            td_error *err)
{
    if (td_span_length(span) > TD_MAX_NAME_BYTES)
        return td_fail_limit(err, "bytes in a name", TD_MAX_NAME_BYTES);
    td_text text = td_span_text(in, span);
    *name = (td_text){td_arena_text(arena, text.data, text.length), text.length};
    return td_arena_check(arena, err);
}

static td_wire wire_of(uint32_t field)
{
    return field == FLOAT_DATA    ? TD_WIRE_FIXED32
           : field == DOUBLE_DATA ? TD_WIRE_FIXED64
                                  : TD_WIRE_VARINT;
}

static bool holds(const td_field *field, td_wire wire)
{
    return field->wire == wire || field->wire == TD_WIRE_BYTES;
}

static void add_run(field_runs *sum, td_span run)
{
    if (td_span_length(run))
        *sum = (field_runs){sum->runs + 1, sum->bytes + td_span_length(run), run};
}

static td_status add_dims(tensor_proto *t, td_cursor *in, td_span run, td_error *err)
{
    for (uint64_t dim; td_next_varint(&dim, in, &run); t->dims[t->ndim++] = dim)
        if (t->ndim == TD_MAX_RANK)
            return td_fail_limit(err, "axes in a tensor", TD_MAX_RANK);
    return TD_OK;
}

static void note_external_entry(tensor_proto *t, td_cursor *in, td_span entry)
{
    td_span key = td_find_field(in, entry, KEY, TD_WIRE_BYTES).payload;
    td_span value = td_find_field(in, entry, VALUE, TD_WIRE_BYTES).payload;
    if (td_span_is(in, key, "location"))
        t->location = value;
    else if (td_span_is(in, key, "offset"))
        t->offset = value;
    else if (td_span_is(in, key, "length"))
        t->length = value;
}

static td_status read_proto(tensor_proto *t, td_cursor *in, td_span message, td_error *err)
{
    *t = (tensor_proto){0};
    for (td_field f; td_next_field(&f, in, &message);) {
        if (f.number == DIMS && holds(&f, TD_WIRE_VARINT))
            TD_TRY(add_dims(t, in, f.payload, err));
        else if (td_field_is(&f, DATA_TYPE, TD_WIRE_VARINT))
            t->data_type = f.value;
        else if (td_field_is(&f, SEGMENT, TD_WIRE_BYTES))
            t->is_segment = true;
        else if (td_field_is(&f, NAME, TD_WIRE_BYTES))
            t->name = f.payload;
        else if (td_field_is(&f, RAW_DATA, TD_WIRE_BYTES))
            t->raw_data = f.payload;
        else if (td_field_is(&f, EXTERNAL_DATA, TD_WIRE_BYTES))
            note_external_entry(t, in, f.payload);
        else if (td_field_is(&f, DATA_LOCATION, TD_WIRE_VARINT))
            t->data_location = f.value;
        else if (f.number < TD_COUNT(t->typed) && holds(&f, wire_of(f.number)))
            add_run(&t->typed[f.number], f.payload);
    }
    return td_cursor_check(in, err);
}

static td_status place_externally(td_tensor_spec *spec, const tensor_proto *t, td_cursor *in,
                                  td_arena *arena, td_error *err)
{
    td_text location = {0};
    TD_TRY(td_onnx_keep_name(&location, in, t->location, arena, err));
    if (!location.length || strlen(location.data) != location.length)
        return td_fail(err, TD_INVALID_MODEL, "its external data has no location" TD_CORRUPT);
    if ((td_span_length(t->offset) && !td_parse_u64(&spec->offset, td_span_text(in, t->offset))) ||
        (td_span_length(t->length) && !td_parse_u64(&spec->bytes, td_span_text(in, t->length))))
        return td_fail(err, TD_INVALID_MODEL,
                       "the offset or length of its external data is not a number" TD_CORRUPT);
    spec->file = location.data;
    if (!spec->bytes)
        spec->flags |= TD_TENSOR_UNSIZED;
    return TD_OK;
}

/* Varints cannot be counted without reading them, but each takes from 1 to 10 bytes. */
static bool could_fill(const td_tensor_spec *spec, td_onnx_numbers numbers, const field_runs *found)
{
    const td_dtype_info *type = &td_dtypes[td_dtype_by_name(spec->dtype)];
    uint64_t elements = 1, bytes;
    bool fits = true;
    for (size_t axis = 0; axis < spec->rank; axis++)
        fits &= td_mul_size(&elements, elements, spec->shape[axis]);
    if (!fits ||
        !td_mul_size(&bytes, td_ceil_div(elements, type->block_elements), type->block_bytes))
        return false;
    if (numbers.wire != TD_WIRE_VARINT)
        return found->bytes == bytes;
    uint64_t count = bytes / numbers.width;
    return count <= found->bytes && count >= found->runs &&
           count >= td_ceil_div(found->bytes, TD_MAX_VARINT_BYTES);
}

static td_status place_numbers(td_tensor_spec *spec, td_onnx_numbers numbers,
                               const field_runs *found, td_span message, td_arena *arena,
                               td_error *err)
{
    if (!could_fill(spec, numbers, found))
        return td_fail(err, TD_INVALID_MODEL,
                       "its shape and dtype %s do not fit its %" PRIu64 " bytes of data" TD_CORRUPT,
                       spec->dtype, found->bytes);
    if (!found->runs || (found->runs == 1 && numbers.wire != TD_WIRE_VARINT)) {
        spec->offset = found->runs ? found->last.start : message.end;
        spec->bytes = found->bytes;
        return TD_OK;
    }
    spec->flags |= TD_TENSOR_STAGED;
    spec->offset = message.start;
    spec->bytes = td_span_length(message);
    spec->detail = td_arena_copy(arena, &numbers, sizeof numbers);
    spec->detail_size = sizeof numbers;
    return td_arena_check(arena, err);
}

static td_dtype dtype_of(const tensor_proto *t)
{
    return t->data_type < TD_COUNT(types) ? types[t->data_type].dtype : TD_DTYPE_UNKNOWN;
}

/* A prefix keeps the dtype out of the dtype table, so that the tensor is listed but not served. */
static td_status describe(td_tensor_spec *spec, const tensor_proto *t, const char *prefix,
                          td_cursor *in, td_arena *arena, td_error *err)
{
    td_text name = {0};
    TD_TRY(td_onnx_keep_name(&name, in, t->name, arena, err));
    *spec = (td_tensor_spec){.struct_size = sizeof *spec,
                             .name = name.data,
                             .name_length = name.length,
                             .dtype = td_dtypes[dtype_of(t)].name,
                             .rank = t->ndim,
                             .shape = td_arena_copy(arena, t->dims, t->ndim * sizeof *t->dims)};
    if (t->data_type == STRING_TYPE)
        spec->dtype = "STRING";
    else if (dtype_of(t) == TD_DTYPE_UNKNOWN)
        spec->dtype = td_arena_printf(arena, "ONNX_TYPE_%" PRIu64, t->data_type);
    if (prefix && spec->dtype)
        spec->dtype = td_arena_printf(arena, "%s%s", prefix, spec->dtype);
    return td_arena_check(arena, err);
}

static td_status place(td_tensor_spec *spec, const tensor_proto *t, td_cursor *in, td_span message,
                       td_arena *arena, td_error *err)
{
    if (t->data_location == EXTERNAL)
        return place_externally(spec, t, in, arena, err);
    if (td_span_length(t->raw_data) || dtype_of(t) == TD_DTYPE_UNKNOWN || t->is_segment) {
        spec->offset = t->raw_data.start;
        spec->bytes = td_span_length(t->raw_data);
        return TD_OK;
    }
    const td_dtype_info *type = &td_dtypes[dtype_of(t)];
    uint32_t field = types[t->data_type].field;
    uint32_t width = type->block_bytes / (type->type_class == TD_CLASS_COMPLEX ? 2 : 1);
    return place_numbers(spec, (td_onnx_numbers){field, wire_of(field), width}, &t->typed[field],
                         message, arena, err);
}

td_status td_onnx_read_tensor(td_tensor_spec *spec, td_cursor *in, td_span tensor, td_arena *arena,
                              td_error *err)
{
    tensor_proto t;
    TD_TRY(read_proto(&t, in, tensor, err));
    TD_TRY(describe(spec, &t, t.is_segment ? "SEGMENT_" : NULL, in, arena, err));
    if (place(spec, &t, in, tensor, arena, err) != TD_OK)
        return td_error_context(err, "tensor '%.200s'", spec->name);
    return TD_OK;
}

td_status td_onnx_read_sparse(td_tensor_spec *spec, td_cursor *in, td_span sparse, td_arena *arena,
                              td_error *err)
{
    tensor_proto t;
    TD_TRY(
        read_proto(&t, in, td_find_field(in, sparse, SPARSE_VALUES, TD_WIRE_BYTES).payload, err));
    t.ndim = 0;
    for (td_field f; td_next_field(&f, in, &sparse);)
        if (f.number == SPARSE_DIMS && holds(&f, TD_WIRE_VARINT))
            TD_TRY(add_dims(&t, in, f.payload, err));
    return describe(spec, &t, "SPARSE_", in, arena, err);
}

static uint64_t count_items(td_cursor *in, const td_field *field, td_onnx_numbers numbers)
{
    if (field->wire == numbers.wire)
        return 1;
    if (numbers.wire != TD_WIRE_VARINT)
        return field->value / numbers.width;
    uint64_t count = 0, unused;
    for (td_span run = field->payload; td_next_varint(&unused, in, &run);)
        count++;
    return count;
}

td_status td_onnx_read_literal(td_tensor_spec *spec, td_cursor *in, td_span attribute,
                               td_arena *arena, td_error *err)
{
    *spec = (td_tensor_spec){.struct_size = sizeof *spec};
    td_span name = td_find_field(in, attribute, ATTRIBUTE_NAME, TD_WIRE_BYTES).payload;
    const struct literal *form = literals;
    while (!td_span_is(in, name, form->attribute))
        if (++form == literals + TD_COUNT(literals))
            return TD_OK;

    field_runs found = {0};
    uint64_t count = 0;
    td_span rest = attribute;
    for (td_field f; td_next_field(&f, in, &rest);) {
        if (f.number != form->numbers.field || !holds(&f, form->numbers.wire))
            continue;
        add_run(&found, f.payload);
        count += count_items(in, &f, form->numbers);
    }
    spec->dtype = form->dtype;
    spec->rank = form->is_list;
    spec->shape = td_arena_copy(arena, &count, sizeof count);
    TD_TRY(td_arena_check(arena, err));
    if (!form->numbers.width)
        return TD_OK;
    if (form->is_list || count)
        return place_numbers(spec, form->numbers, &found, attribute, arena, err);

    /* A proto3 writer omits a value of zero. A staged tensor without a detail reads as zero. */
    spec->flags = TD_TENSOR_STAGED;
    return TD_OK;
}

/* ---- Decoding a staged tensor, whose numbers may be packed, unpacked or both ---- */

typedef struct number_stream {
    td_cursor *in;
    td_onnx_numbers numbers; /* zeroed for a constant that the file leaves out */
    td_span message, run;    /* what is left of each */
    uint64_t split;          /* the rest of a number that the last read ended within */
    size_t split_bytes;
} number_stream;

td_status td_onnx_stream_open(void **stream, td_cursor *in, const td_tensor_spec *tensor,
                              td_error *err)
{
    number_stream *s = *stream = malloc(sizeof *s);
    if (!s)
        return td_fail_memory(err);
    *s = (number_stream){.in = in, .message = {tensor->offset, tensor->offset + tensor->bytes}};
    if (tensor->detail)
        s->numbers = *(const td_onnx_numbers *)tensor->detail;
    else
        s->split_bytes = sizeof s->split;
    return TD_OK;
}

static bool has_more(number_stream *s)
{
    for (td_field f; !td_span_length(s->run) && td_next_field(&f, s->in, &s->message);)
        if (f.number == s->numbers.field && (f.wire == s->numbers.wire || f.wire == TD_WIRE_BYTES))
            s->run = f.payload;
    return td_span_length(s->run) > 0;
}

static size_t copy_floats(uint8_t *dst, number_stream *s, size_t length)
{
    td_seek(s->in, s->run.start);
    length = td_min(length, td_span_length(s->run));
    td_take_into(s->in, dst, length);
    s->run.start += length;
    return length;
}

/* Decodes the complete varints in the cursor's window. Each is written as 8 bytes, and the next
 * overwrites the excess, so this stops short of the end of dst. */
static size_t decode_varints(uint8_t *dst, number_stream *s, size_t length)
{
    td_seek(s->in, s->run.start);
    td_text bytes = td_cursor_peek(s->in, TD_MAX_VARINT_BYTES);
    size_t end = td_min(bytes.length, td_span_length(s->run)), at = 0, done = 0;
    for (uint64_t value; length - done >= sizeof value; done += s->numbers.width) {
        size_t varint_bytes = td_parse_varint(&value, (td_text){bytes.data + at, end - at});
        if (!varint_bytes)
            break;
        memcpy(dst + done, &value, sizeof value);
        at += varint_bytes;
    }
    s->run.start += at;
    return done;
}

static size_t copy_split(uint8_t *dst, number_stream *s, size_t length)
{
    length = td_min(length, s->split_bytes);
    for (size_t i = 0; i < length; i++, s->split >>= 8)
        dst[i] = (uint8_t)s->split;
    s->split_bytes -= length;
    return length;
}

/* Returns how many bytes it wrote; 0 at the end of the numbers, or after an error. */
static size_t read_some(uint8_t *dst, number_stream *s, size_t length)
{
    if (s->split_bytes)
        return copy_split(dst, s, length);
    if (!has_more(s))
        return 0;
    if (s->numbers.wire != TD_WIRE_VARINT)
        return copy_floats(dst, s, length);
    size_t done = decode_varints(dst, s, length);
    if (done || !td_next_varint(&s->split, s->in, &s->run))
        return done;
    s->split_bytes = s->numbers.width;
    return copy_split(dst, s, length);
}

static td_status fail_count(td_error *err, const char *comparison)
{
    return td_fail(err, TD_INVALID_MODEL,
                   "it holds %s numbers than its shape says; the file is corrupt, so download or "
                   "export it again",
                   comparison);
}

td_status td_onnx_stream_read(void *stream, void *dst, size_t length, td_error *err)
{
    if (!length)
        return has_more(stream) ? fail_count(err, "more") : TD_OK;
    for (size_t done = 0, step; done < length; done += step) {
        step = read_some((uint8_t *)dst + done, stream, length - done);
        if (!step)
            return fail_count(err, "fewer");
    }
    return TD_OK;
}
