#include "core/formats/burnpack/cbor_reader.h"

#include <cbor.h>

#include "core/formats/limits.h"

#if CBOR_MAJOR_VERSION == 0 && CBOR_MINOR_VERSION < 9
typedef size_t cbor_length;
#else
typedef uint64_t cbor_length;
#endif

#define ON_VALUE(name, value_type, ...)                 \
    static void on_##name(void *item, value_type value) \
    {                                                   \
        *(td_cbor *)item = (td_cbor){__VA_ARGS__};      \
    }
#define ON_MARK(name, ...)                         \
    static void on_##name(void *item)              \
    {                                              \
        *(td_cbor *)item = (td_cbor){__VA_ARGS__}; \
    }

// clang-format off
ON_VALUE(uint8,    uint8_t,     TD_CBOR_UINT,     .number = value)
ON_VALUE(uint16,   uint16_t,    TD_CBOR_UINT,     .number = value)
ON_VALUE(uint32,   uint32_t,    TD_CBOR_UINT,     .number = value)
ON_VALUE(uint64,   uint64_t,    TD_CBOR_UINT,     .number = value)
ON_VALUE(negint8,  uint8_t,     TD_CBOR_NEGATIVE, .number = value)
ON_VALUE(negint16, uint16_t,    TD_CBOR_NEGATIVE, .number = value)
ON_VALUE(negint32, uint32_t,    TD_CBOR_NEGATIVE, .number = value)
ON_VALUE(negint64, uint64_t,    TD_CBOR_NEGATIVE, .number = value)
ON_VALUE(single,   float,       TD_CBOR_FLOAT,    .real = (double)value)
ON_VALUE(double,   double,      TD_CBOR_FLOAT,    .real = value)
ON_VALUE(boolean,  bool,        TD_CBOR_BOOL,     .number = value)
ON_VALUE(tag,      uint64_t,    TD_CBOR_TAG,      .number = value)
ON_VALUE(array,    cbor_length, TD_CBOR_ARRAY,    .number = value)
ON_VALUE(map,      cbor_length, TD_CBOR_MAP,      .number = value)
ON_MARK(open_array, TD_CBOR_ARRAY, .is_indefinite = true)
ON_MARK(open_map,   TD_CBOR_MAP,   .is_indefinite = true)
ON_MARK(null,       .type = TD_CBOR_NULL)
ON_MARK(break,      .type = TD_CBOR_BREAK)
ON_MARK(chunks,     .type = TD_CBOR_MALFORMED) /* a string in pieces, which serde never writes */
// clang-format on

static void on_text(void *item, cbor_data data, cbor_length length)
{
    *(td_cbor *)item = (td_cbor){TD_CBOR_TEXT, .text = {(const char *)data, length}};
}

static void on_bytes(void *item, cbor_data data, cbor_length length)
{
    (void)data;
    *(td_cbor *)item = (td_cbor){TD_CBOR_BYTES, .number = length};
}

static const struct cbor_callbacks callbacks = {
    .uint8 = on_uint8,
    .uint16 = on_uint16,
    .uint32 = on_uint32,
    .uint64 = on_uint64,
    .negint8 = on_negint8,
    .negint16 = on_negint16,
    .negint32 = on_negint32,
    .negint64 = on_negint64,
    .byte_string_start = on_chunks,
    .byte_string = on_bytes,
    .string_start = on_chunks,
    .string = on_text,
    .indef_array_start = on_open_array,
    .array_start = on_array,
    .indef_map_start = on_open_map,
    .map_start = on_map,
    .tag = on_tag,
    .float2 = on_single,
    .float4 = on_single,
    .float8 = on_double,
    .undefined = on_null,
    .null = on_null,
    .boolean = on_boolean,
    .indef_break = on_break,
};

static td_cbor nothing(td_cbor_type why)
{
    return (td_cbor){why, .text = td_text_of("")};
}

static bool is_container(const td_cbor *item)
{
    return item->type == TD_CBOR_ARRAY || item->type == TD_CBOR_MAP;
}

static td_cbor read_head(td_text bytes)
{
    td_cbor item = {.type = TD_CBOR_TAG};
    while (item.type == TD_CBOR_TAG) {
        if (!bytes.length)
            return nothing(TD_CBOR_CUT_SHORT);
        struct cbor_decoder_result result =
            cbor_stream_decode((cbor_data)bytes.data, bytes.length, &callbacks, &item);
        if (result.status != CBOR_DECODER_FINISHED)
            return nothing(result.status == CBOR_DECODER_ERROR ? TD_CBOR_MALFORMED
                                                               : TD_CBOR_CUT_SHORT);
        bytes = (td_text){bytes.data + result.read, bytes.length - result.read};
    }
    if (is_container(&item) && item.number > bytes.length)
        return nothing(TD_CBOR_CUT_SHORT);
    if (item.type == TD_CBOR_MAP)
        item.number *= 2;
    if (item.type != TD_CBOR_TEXT)
        item.text = td_text_of("");
    item.rest = bytes;
    return item;
}

/* Reads a whole item from the front of `bytes`. Returns its head, or the first error in it. */
static td_cbor read_item(td_text *bytes, unsigned depth)
{
    td_cbor item = read_head(*bytes);
    *bytes = item.rest;
    if (!is_container(&item))
        return item;
    if (depth == TD_MAX_NESTING)
        return nothing(TD_CBOR_TOO_DEEP);
    for (uint64_t i = 0; item.is_indefinite || i < item.number; i++) {
        td_cbor_type type = read_item(bytes, depth + 1).type;
        if (type == TD_CBOR_BREAK)
            return item.is_indefinite && (item.type == TD_CBOR_ARRAY || i % 2 == 0)
                       ? item
                       : nothing(TD_CBOR_MALFORMED);
        if (type >= TD_CBOR_MALFORMED)
            return nothing(type);
    }
    return item;
}

td_cbor td_cbor_open(td_text document)
{
    return read_item(&document, 0);
}

static bool read_next(td_cbor *item, td_cbor *container)
{
    if (!container->is_indefinite && !container->number--)
        return false;
    *item = read_item(&container->rest, 0);
    return item->type < TD_CBOR_BREAK;
}

static bool next_item(td_cbor *item, td_cbor *array)
{
    return array->type == TD_CBOR_ARRAY && read_next(item, array);
}

bool td_cbor_next_pair(td_cbor *key, td_cbor *value, td_cbor *map)
{
    return map->type == TD_CBOR_MAP && read_next(key, map) && read_next(value, map);
}

td_cbor td_cbor_get(td_cbor map, const char *key)
{
    td_cbor found = nothing(TD_CBOR_ABSENT);
    for (td_cbor its_key, value; td_cbor_next_pair(&its_key, &value, &map);)
        if (td_text_is(its_key.text, key))
            found = found.type == TD_CBOR_ABSENT ? value : nothing(TD_CBOR_MALFORMED);
    return found;
}

bool td_cbor_read_uints(uint64_t *values, size_t *count, size_t room, td_cbor array)
{
    *count = 0;
    for (td_cbor item; next_item(&item, &array); ++*count) {
        if (item.type != TD_CBOR_UINT)
            return false;
        if (*count < room)
            values[*count] = item.number;
    }
    return array.type == TD_CBOR_ARRAY;
}

td_text td_cbor_variant(td_cbor *payload, td_cbor item)
{
    td_cbor name, value, extra;
    *payload = nothing(TD_CBOR_ABSENT);
    if (!td_cbor_next_pair(&name, &value, &item) || read_next(&extra, &item))
        return item.text;
    *payload = value;
    return name.text;
}

static void report_container(td_meta *out, td_cbor container)
{
    td_cbor key, item;
    if (container.type == TD_CBOR_ARRAY)
        td_meta_begin_list(out);
    else
        td_meta_begin_map(out);
    while (next_item(&item, &container))
        td_cbor_report(out, item);
    while (td_cbor_next_pair(&key, &item, &container)) {
        if (key.type != TD_CBOR_TEXT)
            continue;
        td_meta_key(out, key.text.data, key.text.length);
        td_cbor_report(out, item);
    }
    td_meta_end(out);
}

void td_cbor_report(td_meta *out, td_cbor item)
{
    if (is_container(&item))
        report_container(out, item);
    else if (item.type == TD_CBOR_TEXT)
        td_meta_text(out, item.text.data, item.text.length);
    else if (item.type == TD_CBOR_UINT)
        td_meta_uint(out, item.number);
    else if (item.type == TD_CBOR_NEGATIVE && item.number <= INT64_MAX)
        td_meta_int(out, -1 - (int64_t)item.number);
    else if (item.type == TD_CBOR_NEGATIVE)
        td_meta_float(out, -1 - (double)item.number);
    else if (item.type == TD_CBOR_FLOAT)
        td_meta_float(out, item.real);
    else if (item.type == TD_CBOR_BOOL)
        td_meta_bool(out, item.number != 0);
    else
        td_meta_null(out);
}
