#include "core/formats/import.h"

#include <errno.h>
#include <unistd.h>

#include "core/formats/builder.h"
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
