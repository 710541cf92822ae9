/* Writes burnpack as Burn has since 0.20: a preamble, one CBOR map, and the tensors, each at a
 * multiple of 256. Nothing follows the last, since readers tell the layout by the file's size. */
#include <cbor.h>
#include <jansson.h>

#include "core/export/container.h"

enum { PREAMBLE_BYTES = 10, LENGTH_AT = 6, ALIGNMENT = 256, MAX_HEAD_BYTES = 9 };

/* The map is encoded as a stream: a tree of 100,000 descriptors would be many times its size. */
static void put_head(td_buffer *out, size_t encode(size_t, unsigned char *, size_t), size_t count)
{
    unsigned char head[MAX_HEAD_BYTES];
    td_buffer_append(out, head, encode(count, head, sizeof head));
}

static void put_uint(td_buffer *out, uint64_t value)
{
    unsigned char head[MAX_HEAD_BYTES];
    td_buffer_append(out, head, cbor_encode_uint(value, head, sizeof head));
}

static void put_text(td_buffer *out, td_text text)
{
    put_head(out, cbor_encode_string_start, text.length);
    td_buffer_append(out, text.data, text.length);
}

static void put_word(td_buffer *out, const char *word)
{
    put_text(out, td_text_of(word));
}

static void put_uints(td_buffer *out, const uint64_t *values, size_t count)
{
    put_head(out, cbor_encode_array_start, count);
    for (size_t i = 0; i < count; i++)
        put_uint(out, values[i]);
}

static td_status check(const td_output *output, td_error *err)
{
    const td_dtype_info *type = &td_dtypes[output->array->dtype];
    bool is_integral = type->type_class == TD_CLASS_BOOL || type->type_class == TD_CLASS_SIGNED ||
                       type->type_class == TD_CLASS_UNSIGNED;
    bool is_wide_float = type->type_class == TD_CLASS_FLOAT && type->block_bytes > 1;
    if (type->block_elements == 1 && (is_integral || is_wide_float))
        return TD_OK;
    return td_fail_format("bpk", output, err);
}

static void put_descriptor(td_buffer *out, const td_output *output, uint64_t start)
{
    bool has_id = output->stored->flags & TD_TENSOR_HAS_PARAM_ID;
    put_head(out, cbor_encode_map_start, has_id ? 4 : 3);
    put_word(out, "dtype");
    if (output->array->dtype == TD_BOOL) {
        put_head(out, cbor_encode_map_start, 1);
        put_word(out, "Bool");
    }
    put_word(out, output->array->dtype == TD_BOOL ? "Native" : td_output_dtype_name(output));
    put_word(out, "shape");
    put_uints(out, output->array->shape, output->array->ndim);
    put_word(out, "data_offsets");
    put_uints(out, (uint64_t[]){start, start + output->array->bytes}, 2);
    if (has_id) {
        put_word(out, "param_id");
        put_uint(out, output->stored->extra->param_id);
    }
}

static void put_metadata(td_buffer *out, json_t *metadata)
{
    put_word(out, "metadata");
    put_head(out, cbor_encode_map_start, json_object_size(metadata));
    for (void *at = json_object_iter(metadata); at; at = json_object_iter_next(metadata, at)) {
        const json_t *value = json_object_iter_value(at);
        put_word(out, json_object_iter_key(at));
        put_text(out, (td_text){json_string_value(value), json_string_length(value)});
    }
}

static td_status make_header(td_buffer *header, const td_contents *contents, td_error *err)
{
    static const char preamble[PREAMBLE_BYTES] = "NRUB\x01"; /* a u16 version, a u32 length */
    uint64_t offset = 0;
    bool has_metadata = json_object_size(contents->metadata) > 0;
    td_buffer_append(header, preamble, sizeof preamble);
    put_head(header, cbor_encode_map_start, has_metadata ? 2 : 1);
    put_word(header, "tensors");
    put_head(header, cbor_encode_map_start, contents->count);
    for (size_t i = 0; i < contents->count; i++) {
        const td_output *output = &contents->outputs[i];
        TD_TRY(td_container_advance(&offset, -offset % ALIGNMENT, err));
        put_text(header, output->name);
        put_descriptor(header, output, offset);
        TD_TRY(td_container_advance(&offset, output->array->bytes, err));
        TD_TRY(td_container_check_header(header, err));
    }
    if (has_metadata)
        put_metadata(header, contents->metadata);
    TD_TRY(td_container_check_header(header, err));
    memcpy(header->data + LENGTH_AT, &(uint32_t){(uint32_t)(header->length - PREAMBLE_BYTES)}, 4);
    return TD_OK;
}

const td_container td_container_burnpack = {"bpk", check, td_output_order, make_header, ALIGNMENT};
