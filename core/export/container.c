#include "core/export/container.h"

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

int td_named_output_order(const void *a, const void *b)
{
    return td_text_compare(((const td_named_output *)a)->name, ((const td_named_output *)b)->name);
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

td_status td_container_add_header(td_view *view, td_header_fn *make, const td_contents *contents,
                                  td_error *err)
{
    td_buffer header = {0};
    td_status status = make(&header, contents, err);
    if (status == TD_OK)
        status = td_view_take_literal(view, &header, err);
    td_buffer_free(&header);
    return status;
}
