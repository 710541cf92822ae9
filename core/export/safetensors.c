/* Writes safetensors: a u64 length, JSON padded to a multiple of 8, and the tensors. The format
 * allows no gaps, so it is their order that aligns them. */
#include <inttypes.h>

#include "core/export/container.h"
#include "core/json/json.h"

static bool holds(const td_output *output)
{
    const td_dtype_info *type = &td_dtypes[output->array->dtype];
    if (type->type_class == TD_CLASS_FLOAT)
        return td_array_elements(output->array) % type->block_elements == 0;
    return type->type_class != TD_CLASS_NONE && type->block_elements == 1 && type->block_bytes <= 8;
}

static td_status check(const td_output *output, td_error *err)
{
    if (td_text_is(output->name, "__metadata__"))
        return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                       "safetensors reserves this name; ask for another format");
    return holds(output) ? TD_OK : td_fail_format("safetensors", output, err);
}

static uint32_t alignment_of(const td_output *output)
{
    const td_dtype_info *type = &td_dtypes[output->array->dtype];
    return type->block_elements == 1 ? type->block_bytes : 1;
}

/* Widest type first, and then as they are stored, so that the disk is read forwards. */
static int order(const void *a, const void *b)
{
    const td_output *x = a;
    const td_output *y = b;
    if (alignment_of(x) != alignment_of(y))
        return alignment_of(x) > alignment_of(y) ? -1 : 1;
    if (x->stored->file != y->stored->file)
        return x->stored->file < y->stored->file ? -1 : 1;
    if (x->stored->offset != y->stored->offset)
        return x->stored->offset < y->stored->offset ? -1 : 1;
    return td_output_order(a, b);
}

static void append_tensor(td_buffer *header, const td_output *output, uint64_t start)
{
    td_json_append(header, td_json_text(output->name));
    td_buffer_printf(header, ":{\"dtype\":\"%s\",\"shape\":", td_output_dtype_name(output));
    td_append_shape(header, output->array->shape, output->array->ndim);
    td_buffer_printf(header, ",\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", start,
                     start + output->array->bytes);
}

static td_status make_header(td_buffer *header, const td_contents *contents, td_error *err)
{
    uint64_t offset = 0;
    bool has_metadata = json_object_size(contents->metadata) > 0;
    td_buffer_append(header, &(uint64_t){0}, 8);
    td_buffer_puts(header, has_metadata ? "{\"__metadata__\":" : "{");
    if (has_metadata)
        td_json_append(header, json_incref(contents->metadata));
    for (size_t i = 0; i < contents->count; i++) {
        td_buffer_puts(header, i || has_metadata ? "," : "");
        append_tensor(header, &contents->outputs[i], offset);
        TD_TRY(td_container_advance(&offset, contents->outputs[i].array->bytes, err));
        TD_TRY(td_container_check_header(header, err));
    }
    td_buffer_printf(header, "}%*s", (int)(-(header->length + 1) % 8), "");
    TD_TRY(td_container_check_header(header, err));
    memcpy(header->data, &(uint64_t){header->length - 8}, 8);
    return TD_OK;
}

const td_container td_container_safetensors = {"safetensors", check, order, make_header, 1};
