#include "core/formats/import.h"

#include <errno.h>
#include <unistd.h>

#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/limits.h"
#include "core/formats/meta.h"
#include "core/formats/registry.h"

/* Where the model ends in its file; 0 if its format does not tell. */
static uint64_t end_of_model(const td_builder *builder)
{
    const td_table *table = builder->table;
    const td_format *format = td_format_of(table->importer);
    if (!format || !format->ends_with_tensors)
        return builder->model_end;
    uint64_t end = 0;
    for (const td_tensor *t = table->tensors; t < table->tensors + table->tensor_count; t++)
        if (!t->file)
            end = td_max(end, t->offset + (t->extra ? t->extra->file_bytes : t->bytes));
    return end;
}

/* After `cat a b` the header of a is still valid, so b would be silently ignored. */
static td_status check_nothing_follows(const td_builder *builder, td_cursor *in, td_error *err)
{
    uint64_t end = end_of_model(builder);
    uint64_t alignment = td_max(builder->table->alignment, 1);
    uint64_t starts[] = {end, td_ceil_div(end, alignment) * alignment};
    for (size_t i = 0; end && i < TD_COUNT(starts) && starts[i] < td_cursor_size(in); i++) {
        td_seek(in, starts[i]);
        if (td_starts_a_model(td_cursor_peek(in, TD_HEAD_BYTES)))
            return td_fail_concatenated(err);
    }
    return td_cursor_check(in, err);
}

/* Whether it is named as split(1) and upload tools name the pieces of a file. */
static bool is_named_as_piece(const char *name)
{
    name = td_base_name(name);
    return td_matches_any(name, "*part[0-9]*of*[0-9]*") ||
           (!td_importer_by_name(name) &&
            td_matches_any(name, "*.*[._-]part* *.*[._-]split* *.*[._-]chunk* *.*[._-]a[a-z] "
                                 "*.*.a *.*[._-][01] *.*[._-]0[01] *.*[._-]00*[01]"));
}

static td_status run_importer(td_table *table, td_cursor *in, td_error *err)
{
    td_builder builder = {.table = table};
    td_status status = td_importer_result(table->importer->read_table(&builder, in, err), in, err);
    if (status == TD_OK)
        status = td_builder_finish(&builder, err);
    if (status == TD_OK)
        status = check_nothing_follows(&builder, in, err);
    td_builder_free(&builder);
    return status;
}

static td_status import(td_table *table, td_cursor *in, td_error *err)
{
    TD_TRY(td_identify(&table->importer, in, err));
    if (!table->importer)
        return TD_OK;

    td_status status = run_importer(table, in, err);
    if (status == TD_INVALID_MODEL && is_named_as_piece(table->file.name))
        return td_fail(err, status,
                       "the file is not whole, and its name says that it is one piece of a larger "
                       "one; join the pieces in order, with cat");
    /* This file may itself have needed too much memory. As an I/O error it is listed and retried
     * later, and the scan goes on. */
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
    /* Unless the importer knows better, all of the header may be metadata. */
    if (!table->header_memory && table->importer && table->importer->read_metadata)
        table->header_memory = TD_META_GROWTH * in.bytes_read;
    td_cursor_free(&in);
    close(fd);

    td_error unused;
    return td_hash_end(table->header_digest, &hash, &unused) ? td_fail_memory(err) : status;
}

/* Chooses by name when the content could not be read. After an I/O error any file may be a model,
 * so it is listed with its error, unless we lack permission to read it. */
static const td_importer *importer_of_unread(const td_table *table)
{
    const td_importer *named = td_importer_by_name(table->file.name);
    if (named || table->code != TD_IO_ERROR)
        return named;
    bool forbidden = access(table->file.path, R_OK) != 0 && errno == EACCES;
    return forbidden ? NULL : &td_unknown_importer;
}

static td_status fill(td_table *table, td_error *err)
{
    td_error cause = {0};
    table->code = open_and_import(table, &cause);
    if (table->code == TD_NO_MEMORY)
        return (*err = cause).code;
    if (table->code == TD_OK)
        return td_arena_check(&table->arena, err);
    if (!table->importer)
        table->importer = importer_of_unread(table);
    table->message = td_arena_printf(&table->arena, "%s", cause.message);
    return td_arena_check(&table->arena, err);
}

td_status td_table_read(td_table **table, const td_file *file, const td_importer *importer,
                        td_error *err)
{
    TD_TRY(td_table_new(table, file, err));
    (*table)->importer = importer;
    td_status status = fill(*table, err);
    if (status != TD_OK) {
        td_table_unref(*table);
        *table = NULL;
    }
    return status;
}

td_status td_table_read_record(td_table **table, td_extent start, uint64_t length, int fd,
                               const td_importer *importer, td_error *err)
{
    td_cursor in;
    td_cursor_init_record(&in, &(td_file){0}, start, length, fd);
    TD_TRY(td_table_new(table, in.file, err));
    (*table)->importer = importer;
    td_status status = run_importer(*table, &in, err);
    td_cursor_free(&in);
    return status;
}
