#include "core/formats/table.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/formats/builder.h"
#include "core/formats/cursor.h"
#include "core/formats/registry.h"

static td_status import(td_table *table, td_cursor *in, td_error *err)
{
    TD_TRY(td_identify(&table->importer, in, err));
    if (!table->importer)
        return TD_OK;

    td_builder builder = {.table = table};
    td_status status = td_importer_result(table->importer->read_table(&builder, in, err), in, err);
    if (status == TD_OK)
        status = td_builder_finish(&builder, err);
    td_builder_free(&builder);
    /* This file may be what asked for too much. As an I/O error it is listed, and tried again. */
    if (status == TD_NO_MEMORY)
        status = err->code = TD_IO_ERROR;
    return status;
}

static td_status open_and_import(td_table *table, td_error *err)
{
    int fd;
    TD_TRY(td_file_open(&fd, &table->file, err));
    td_hash hash = td_hash_begin();
    td_cursor in;
    td_cursor_init(&in, &table->file, fd);
    in.hash = &hash;
    td_status status = import(table, &in, err);
    td_cursor_free(&in);
    close(fd);

    td_error unused;
    return td_hash_end(table->header_digest, &hash, &unused) ? td_fail_memory(err) : status;
}

/* A file whose content could not be seen goes by its name. One that the disk failed to give may be
 * a model whatever its name, and so is listed with its error rather than left out. */
static const td_importer *importer_of_unread(const td_table *table)
{
    static const td_importer unknown = {.format = NULL};
    const td_importer *named = td_importer_by_name(table->file.name);
    if (named || table->code != TD_IO_ERROR)
        return named;
    bool forbidden = access(table->file.path, R_OK) != 0 && errno == EACCES;
    return forbidden ? NULL : &unknown;
}

td_status td_table_read(td_table **table, const td_file *file, const td_importer *importer,
                        td_error *err)
{
    td_table *made = *table = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    *made = (td_table){.references = 1, .file = *file, .importer = importer};
    made->file.name = td_arena_printf(&made->arena, "%s", file->name);
    made->file.path = td_arena_printf(&made->arena, "%s", file->path);

    td_error cause = {0};
    made->code = made->arena.failed ? td_fail_memory(&cause) : open_and_import(made, &cause);
    if (made->code != TD_OK && made->code != TD_NO_MEMORY && !made->importer)
        made->importer = importer_of_unread(made);
    if (made->code != TD_OK)
        made->message = td_arena_printf(&made->arena, "%s", cause.message);
    if (made->code != TD_NO_MEMORY && !made->arena.failed)
        return TD_OK;

    td_status status = made->arena.failed ? td_fail_memory(err) : (*err = cause).code;
    td_table_unref(made);
    *table = NULL;
    return status;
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

uint64_t td_tensor_elements(const td_tensor *tensor)
{
    uint64_t elements = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        elements *= tensor->shape[axis];
    return elements;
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
                            .rank = tensor->rank,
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
           !(tensor->extra && tensor->extra->strides);
}
