/* The input is two files with a separator between them: a .distcp and the .metadata that describes
 * it, or else the safetensors of two ranks. Their pieces are joined and read. */
#include "core/array/nodes.h"
#include "core/base/util.h"
#include "core/catalog/model_builder.h"
#include "core/formats/import.h"
#include "core/formats/registry.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_TENSORS = 8, READ_BYTES = 4096 };

static const char separator[] = "<next>";

static td_table *read_part(const td_file *file, uint64_t offset, uint64_t length,
                           const td_importer *importer)
{
    int fd;
    td_table *table;
    td_error err;
    REQUIRE(td_file_open(&fd, file, &err) == TD_OK);
    td_status status =
        td_table_read_record(&table, (td_extent){file, offset}, length, fd, importer, &err);
    td_file_close(file, fd);
    if (status == TD_OK)
        return table;
    REQUIRE(err.message[0]);
    td_table_unref(table);
    return NULL;
}

static void read_ends(const td_model *model, const td_tensor *tensor)
{
    td_arena arena = {0};
    td_reader reader = td_reader_for(&(td_context){fuzz_engine(), .arena = &arena});
    const td_array *array = td_stored(&arena, model, tensor);
    uint8_t bytes[READ_BYTES];
    size_t length = td_min(array->bytes / 4, sizeof bytes);
    uint64_t starts[] = {0, length, array->bytes - length};
    for (size_t i = 0; length && i < TD_COUNT(starts); i++) {
        td_error err;
        uint64_t end = td_min(starts[i] + 2 * length, array->bytes);
        td_status status = td_reader_read(bytes, &reader, array, starts[i], length, end, &err);
        REQUIRE(status == TD_OK || status == TD_INVALID_MODEL);
    }
    td_reader_close(&reader);
    td_arena_free(&arena);
}

/* The tables' offsets are taken to count from the start of the input. */
static void read_model(td_table *const *tables, size_t count, const td_file *file)
{
    td_model_builder builder;
    td_model_builder_init(&builder, "", file->name);
    builder.is_distributed = true;
    for (size_t i = 0; i < count; i++)
        td_model_builder_add_weights(&builder, file, tables[i]);
    for (size_t i = 0; i < tables[0]->external_count; i++) {
        td_model_builder_add_data(&builder, file);
        if (tables[0]->externals[i].bytes_needed > file->stamp.size)
            td_model_builder_fail(&builder, TD_INVALID_MODEL, "truncated");
    }
    td_model *model;
    td_error err;
    REQUIRE(td_model_builder_finish(&model, &builder, NULL, false, &err) == TD_OK);
    for (size_t i = 0; i < td_min(model->tensor_count, MAX_TENSORS); i++)
        read_ends(model, &model->tensors[i]);
    td_model_unref(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint8_t *middle = memmem(data, size, separator, strlen(separator));
    if (!middle)
        return -1;
    td_file file = fuzz_file(data, size);
    size_t first_bytes = (size_t)(middle - data), second = first_bytes + strlen(separator);
    td_table *tables[2] = {read_part(&file, second, size - second, &td_distributed_importer)};
    if (tables[0]) {
        read_model(tables, 1, &file);
    } else {
        tables[0] = read_part(&file, 0, first_bytes, &td_format_safetensors.importer);
        tables[1] = read_part(&file, second, size - second, &td_format_safetensors.importer);
        if (tables[0] && tables[1])
            read_model(tables, 2, &file);
    }
    td_table_unref(tables[0]);
    td_table_unref(tables[1]);
    return 0;
}
