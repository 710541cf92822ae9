#include "core/export/container.h"

#include <stdlib.h>
#include <strings.h>

#include "core/base/util.h"
#include "core/formats/limits.h"

td_status td_container_find(const td_container **container, td_text name, td_error *err)
{
    static const td_container *const containers[] = {&td_container_safetensors,
                                                     &td_container_burnpack};
    for (size_t i = 0; i < TD_COUNT(containers); i++) {
        *container = containers[i];
        if (!name.data || strcasecmp(name.data, containers[i]->name) == 0)
            return TD_OK;
    }
    return td_fail(err, TD_INVALID_PARAMETER, "format: '%.*s' is neither safetensors nor bpk",
                   TD_SHOW(name));
}

static td_status align(td_view *view, size_t alignment, td_error *err)
{
    static const char zeros[256];
    size_t length = -view->length % alignment;
    return length ? td_view_add_text(view, (td_text){zeros, length}, err) : TD_OK;
}

td_status td_container_write(td_view *view, const td_container *container,
                             const td_contents *contents, td_error *err)
{
    if (contents->count)
        qsort(contents->outputs, contents->count, sizeof(td_output), container->order);
    td_buffer header = {0};
    td_status status = container->make_header(&header, contents, err);
    if (status != TD_OK) {
        td_buffer_free(&header);
        return status;
    }
    TD_TRY(td_view_add_buffer(view, &header, err));
    TD_TRY(align(view, container->alignment, err));
    for (size_t i = 0; i < contents->count; i++) {
        TD_TRY(align(view, container->alignment, err));
        TD_TRY(td_view_add_array(view, contents->outputs[i].array, err));
    }
    return TD_OK;
}

uint64_t td_container_memory(td_text name)
{
    enum { ARRAYS = 256, SEGMENTS = 64, HEADER = 128 }; /* besides the name */
    return 2 * sizeof(td_output) + ARRAYS + SEGMENTS + HEADER + name.length;
}

int td_output_order(const void *a, const void *b)
{
    return td_text_compare(((const td_output *)a)->name, ((const td_output *)b)->name);
}

td_status td_container_advance(uint64_t *offset, uint64_t bytes, td_error *err)
{
    if (td_add_size(offset, *offset, bytes))
        return TD_OK;
    return td_fail(err, TD_RESULT_TOO_LARGE, "the result's size overflows; ask for less");
}

td_status td_container_check_header(const td_buffer *header, td_error *err)
{
    if (header->length > TD_MAX_HEADER_BYTES)
        return td_fail(err, TD_RESULT_TOO_LARGE,
                       "the header would pass the %d bytes that readers accept; take the tensors "
                       "in parts with match=",
                       TD_MAX_HEADER_BYTES);
    return td_buffer_check(header, err);
}

td_status td_fail_format(const char *format, const td_output *output, td_error *err)
{
    const char *dtype = td_output_dtype_name(output);
    if (td_can_convert(output->source, TD_TO_F32))
        return td_fail(
            err, TD_DTYPE_REQUIRED,
            "format=%s cannot hold %s; add dtype=%s, or fetch the tensor with format=raw", format,
            dtype, td_dtype_is_real(output->source) ? "f32" : "i64");
    return td_fail(err, TD_UNSUPPORTED_DTYPE,
                   "format=%s cannot hold %s; fetch the tensor with format=raw", format, dtype);
}
