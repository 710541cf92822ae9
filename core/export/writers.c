#include "core/export/writers.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/export/container.h"
#include "core/json/json.h"
#include "kernels/number.h"

td_status td_fail_format(const char *format, const td_output *output, td_error *err)
{
    if (td_can_convert(output->source, TD_TO_F32))
        return td_fail(
            err, TD_DTYPE_REQUIRED,
            "format=%s cannot hold %s; add dtype=%s, or fetch the tensor with format=raw", format,
            output->dtype_name, td_dtype_is_real(output->source) ? "f32" : "i64");
    return td_fail(err, TD_UNSUPPORTED_DTYPE,
                   "format=%s cannot hold %s; fetch the tensor with format=raw", format,
                   output->dtype_name);
}

static td_status write_npy(td_view *view, const td_output *output, td_error *err)
{
    static const char preamble[10] = "\x93NUMPY\x01"; /* version 1.0, then a u16 length */
    const char *descr = td_dtypes[output->dtype].npy_descr;
    if (!descr)
        return td_fail_format("npy", output, err);

    const td_selection *selection = &output->selection;
    td_buffer header = {0};
    td_buffer_append(&header, preamble, sizeof preamble);
    td_buffer_printf(&header, "{'descr': '%s', 'fortran_order': False, 'shape': (", descr);
    for (size_t axis = 0; axis < selection->ndim; axis++)
        td_buffer_printf(&header, "%s%" PRIu64, axis ? ", " : "", selection->shape[axis]);
    td_buffer_puts(&header, selection->ndim == 1 ? ",), }" : "), }");
    td_buffer_printf(&header, "%*s\n", (int)(-(header.length + 1) % 64), "");
    if (!header.failed)
        memcpy(header.data + 8, &(uint16_t){(uint16_t)(header.length - sizeof preamble)}, 2);
    TD_TRY(td_view_take_literal(view, &header, err));
    return td_view_add_output(view, output, err);
}

static td_status write_safetensors(td_view *view, const td_output *output, td_error *err)
{
    td_named_output only = {td_tensor_name(output->tensor), output};
    TD_TRY(td_container_safetensors.check(&only, err));
    return td_container_safetensors.write(view, &(td_contents){.tensors = &only, .count = 1}, err);
}

/* Widens to the type that holds every value exactly, and prints each. */
static void append_values(td_buffer *text, const uint8_t *values, uint8_t *wide,
                          const td_output *output)
{
    const td_dtype_info *type = &td_dtypes[output->dtype];
    uint64_t count = output->selection.elements;
    if (output->dtype == TD_U64) {
        memcpy(wide, values, output->bytes);
    } else {
        td_kernels reference;
        td_kernels_init(&reference, 0);
        reference
            .convert[output->dtype][type->type_class == TD_CLASS_FLOAT ? TD_TO_F64 : TD_TO_I64](
                wide, values, td_ceil_div(count, type->block_elements));
    }
    for (size_t i = 0; i < count; i++, wide += 8) {
        td_buffer_puts(text, i ? "," : "");
        if (type->type_class == TD_CLASS_FLOAT)
            td_json_append_float(text, td_load_f64(wide));
        else if (type->type_class == TD_CLASS_BOOL)
            td_buffer_puts(text, td_load_u64(wide) ? "true" : "false");
        else if (type->type_class == TD_CLASS_SIGNED)
            td_buffer_printf(text, "%" PRId64, (int64_t)td_load_u64(wide));
        else
            td_buffer_printf(text, "%" PRIu64, td_load_u64(wide));
    }
}

static td_status write_json(td_view *view, const td_output *output, td_error *err)
{
    const td_selection *selection = &output->selection;
    if (td_dtypes[output->dtype].type_class == TD_CLASS_BLOCK ||
        !td_can_convert(output->dtype, TD_TO_F64))
        return td_fail_format("json", output, err);
    if (selection->elements > TD_MAX_JSON_ELEMENTS)
        return td_fail(err, TD_RESULT_TOO_LARGE,
                       "format=json is limited to %d elements, and this has %" PRIu64
                       "; add slice=, or ask for format=npy",
                       TD_MAX_JSON_ELEMENTS, selection->elements);

    uint64_t start = td_view_length(view);
    TD_TRY(td_view_add_output(view, output, err));
    uint8_t *values = malloc(output->bytes + 8 * (selection->elements + TD_MAX_BLOCK_ELEMENTS));
    if (!values)
        return td_fail_memory(err);
    td_status status = td_view_read(view, values, start, output->bytes, err);

    td_buffer text = {0};
    if (status == TD_OK) {
        td_buffer_printf(&text, "{\"dtype\":\"%s\",\"shape\":", output->dtype_name);
        td_append_shape(&text, selection->shape, selection->ndim);
        td_buffer_puts(&text, ",\"data\":[");
        append_values(&text, values, values + output->bytes, output);
        td_buffer_puts(&text, "]}\n");
        td_piece pieces[] = {{.length = start}, {.prefix = td_text_in(&text)}};
        status = text.failed ? td_fail_memory(err) : td_view_splice(view, pieces, 2, err);
    }
    td_buffer_free(&text);
    free(values);
    return status;
}

const td_writer td_writers[] = {
    {"raw", "application/octet-stream", td_view_add_output},
    {"npy", "application/octet-stream", write_npy},
    {"safetensors", "application/octet-stream", write_safetensors},
    {"json", "application/json", write_json},
    {NULL, NULL, NULL},
};
