#include "core/export/writers.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/export/container.h"
#include "core/json/json.h"
#include "kernels/number.h"

/* JSON is text of unknown length, and so is made whole before it is sent. */
enum { MAX_JSON_ELEMENTS = 256 * 1024, MAX_NUMBER_BYTES = 25 };

static td_status write_raw(td_view *view, const td_context *context, td_output output,
                           td_error *err)
{
    (void)context;
    return td_view_add_array(view, output.array, err);
}

static td_status write_npy(td_view *view, const td_context *context, td_output output,
                           td_error *err)
{
    static const char preamble[10] = "\x93NUMPY\x01"; /* version 1.0, then a u16 length */
    const td_array *array = output.array;
    const char *descr = td_dtypes[array->dtype].npy_descr;
    if (!descr)
        return td_fail_format("npy", &output, err);

    td_buffer header = {0};
    td_buffer_append(&header, preamble, sizeof preamble);
    td_buffer_printf(&header, "{'descr': '%s', 'fortran_order': False, 'shape': (", descr);
    for (size_t axis = 0; axis < array->ndim; axis++)
        td_buffer_printf(&header, "%s%" PRIu64, axis ? ", " : "", array->shape[axis]);
    td_buffer_puts(&header, array->ndim == 1 ? ",), }" : "), }");
    td_buffer_printf(&header, "%*s\n", (int)(-(header.length + 1) % 64), "");
    if (!header.failed)
        memcpy(header.data + 8, &(uint16_t){(uint16_t)(header.length - sizeof preamble)}, 2);
    TD_TRY(td_view_add_buffer(view, &header, err));
    return write_raw(view, context, output, err);
}

static td_status write_safetensors(td_view *view, const td_context *context, td_output output,
                                   td_error *err)
{
    (void)context;
    TD_TRY(td_container_safetensors.check(&output, err));
    return td_container_write(view, &td_container_safetensors, &(td_contents){&output, 1, NULL},
                              err);
}

/* Widens to the type that holds every value exactly, and prints each. */
static void append_values(td_buffer *text, const uint8_t *values, uint8_t *wide,
                          const td_array *array, const td_kernels *kernels)
{
    const td_dtype_info *type = &td_dtypes[array->dtype];
    uint64_t count = td_array_elements(array);
    td_target widest = type->type_class == TD_CLASS_FLOAT ? TD_TO_F64 : TD_TO_I64;
    if (array->dtype == TD_U64)
        memcpy(wide, values, array->bytes);
    else
        kernels->convert[array->dtype][widest](wide, values,
                                               td_ceil_div(count, type->block_elements));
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

static td_status read_array(uint8_t *dst, const td_context *context, const td_array *array,
                            td_error *err)
{
    td_reader reader = td_reader_for(context);
    td_status status = td_reader_read(dst, &reader, array, 0, array->bytes, array->bytes, err);
    if (status == TD_OK)
        status = td_open_files_check(&reader.files, err);
    td_reader_close(&reader);
    return status;
}

static td_status write_json(td_view *view, const td_context *context, td_output output,
                            td_error *err)
{
    const td_array *array = output.array;
    uint64_t count = td_array_elements(array);
    if (td_dtypes[array->dtype].type_class == TD_CLASS_BLOCK ||
        !td_can_convert(array->dtype, TD_TO_F64))
        return td_fail_format("json", &output, err);
    if (count > MAX_JSON_ELEMENTS)
        return td_fail(err, TD_RESULT_TOO_LARGE,
                       "format=json is limited to %d elements, and this has %" PRIu64
                       "; add slice=, or ask for format=npy",
                       MAX_JSON_ELEMENTS, count);

    td_cost cost = td_array_cost(array);
    size_t value_bytes = array->bytes + 8 * (count + TD_MAX_BLOCK_ELEMENTS);
    bool is_heavy = cost.stages || (cost.computes && array->bytes > TD_SMALL_BYTES);
    uint64_t memory = value_bytes + count * MAX_NUMBER_BYTES;
    TD_TRY(td_context_admit(context, is_heavy,
                            memory + (is_heavy ? td_cost_memory(&cost, array->bytes) : 0), err));

    uint8_t *values = malloc(value_bytes);
    td_status status = values ? read_array(values, context, array, err) : td_fail_memory(err);
    if (status == TD_OK) {
        td_buffer text = {0};
        td_buffer_printf(&text, "{\"dtype\":\"%s\",\"shape\":", td_output_dtype_name(&output));
        td_append_shape(&text, array->shape, array->ndim);
        td_buffer_puts(&text, ",\"data\":[");
        append_values(&text, values, values + array->bytes, array,
                      td_pool_kernels(context->engine->pool));
        td_buffer_puts(&text, "]}\n");
        status = td_view_add_buffer(view, &text, err);
    }
    free(values);
    return status;
}

const td_writer td_writers[] = {
    {"raw", "application/octet-stream", write_raw},
    {"npy", "application/octet-stream", write_npy},
    {"safetensors", "application/octet-stream", write_safetensors},
    {"json", "application/json", write_json},
    {NULL, NULL, NULL},
};
