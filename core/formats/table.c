#include "core/formats/table.h"

#include <stdlib.h>

#include "core/base/util.h"

td_status td_table_new(td_table **table, const td_file *file, td_error *err)
{
    td_table *made = *table = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    *made = (td_table){.references = 1};
    made->file = td_file_copy(&made->arena, file);
    if (!made->arena.failed)
        return TD_OK;
    td_table_unref(made);
    *table = NULL;
    return td_fail_memory(err);
}

td_table *td_table_ref(td_table *table)
{
    table->references++;
    return table;
}

void td_table_unref(td_table *table)
{
    if (!table || --table->references > 0)
        return;
    td_arena_free(&table->arena);
    free(table);
}

int td_tensor_order(const void *a, const void *b)
{
    return td_text_compare(td_tensor_name(a), td_tensor_name(b));
}

int td_placement_order(const void *left, const void *right)
{
    const td_placement *a = left, *b = right;
    return td_text_compare((td_text){a->name, a->name_length}, (td_text){b->name, b->name_length});
}

size_t td_tensors_seek(const td_tensor *tensors, size_t count, td_text name)
{
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (td_text_compare(td_tensor_name(&tensors[middle]), name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const td_tensor *td_tensors_find(const td_tensor *tensors, size_t count, td_text name)
{
    size_t at = td_tensors_seek(tensors, count, name);
    return at < count && !td_text_compare(td_tensor_name(&tensors[at]), name) ? &tensors[at] : NULL;
}

td_text td_parent_module(td_text module)
{
    const char *dot = module.length ? memrchr(module.data, '.', module.length - 1) : NULL;
    return (td_text){module.data, dot ? (size_t)(dot + 1 - module.data) : 0};
}

uint64_t td_tensor_elements(const td_tensor *tensor)
{
    return td_shape_elements(tensor->shape, tensor->ndim);
}

const char *td_tensor_dtype_name(const td_tensor *tensor)
{
    return tensor->dtype == TD_DTYPE_UNKNOWN ? tensor->extra->dtype_name
                                             : td_dtypes[tensor->dtype].name;
}

td_tensor_spec td_tensor_spec_of(const td_tensor *tensor)
{
    return (td_tensor_spec){.struct_size = sizeof(td_tensor_spec),
                            .flags = tensor->flags,
                            .name = tensor->name,
                            .name_length = tensor->name_length,
                            .dtype = td_tensor_dtype_name(tensor),
                            .rank = tensor->ndim,
                            .shape = tensor->shape,
                            .strides = tensor->extra->strides,
                            .offset = tensor->offset,
                            .bytes = tensor->extra->file_bytes,
                            .param_id = tensor->extra->param_id,
                            .detail = tensor->extra->detail,
                            .detail_size = tensor->extra->detail_size};
}

bool td_tensor_is_extent(const td_tensor *tensor)
{
    return !(tensor->flags & (TD_TENSOR_BIG_ENDIAN | TD_TENSOR_STAGED)) &&
           !(tensor->extra && (tensor->extra->strides || tensor->extra->tiling));
}
