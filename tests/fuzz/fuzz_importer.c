/* Gives the input to one importer as a file, and then does with the result what clients can: reads
 * its metadata, and both ends of its first tensors, as stored and converted. */
#include "core/base/util.h"
#include "core/catalog/model_builder.h"
#include "core/formats/import.h"
#include "core/formats/meta.h"
#include "core/formats/registry.h"
#include "core/json/json.h"
#include "core/view/output.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_TENSORS = 8, READ_BYTES = 4096, MAX_STREAM_BYTES = 1 << 22 };

static void read_metadata(const td_table *table)
{
    td_meta meta = {0};
    td_buffer text = {0};
    td_error err;
    if (td_meta_read(&meta, table, &err) == TD_OK) {
        td_meta_append_common(&text, &meta);
        td_meta_append_raw(&text, &meta);
        REQUIRE(td_is_utf8(td_text_in(&text)));
    }
    td_buffer_free(&text);
    td_meta_free(&meta);
}

static void read_ends(const td_tensor_set *set, const td_tensor *tensor, td_dtype dtype)
{
    td_arena arena = {0};
    td_context context = {fuzz_engine(), .arena = &arena};
    td_reader reader = td_reader_for(&context);
    td_entry entry;
    td_output output;
    td_error err = {0};
    REQUIRE(td_set_find(&entry, set, td_tensor_name(tensor), &err) == TD_OK);
    if (td_output_plan(&output, &context, &entry, &(td_query){.dtype = dtype}, &err) == TD_OK) {
        const td_array *array = output.array;
        uint8_t bytes[READ_BYTES];
        size_t length = td_min(array->bytes, sizeof bytes);
        td_status status = td_reader_read(bytes, &reader, array, 0, length, length, &err);
        if (status == TD_OK)
            status = td_reader_read(bytes, &reader, array, array->bytes - length, length,
                                    array->bytes, &err);
        /* A validated tensor that lies in place is always readable. */
        REQUIRE(status == TD_OK || tensor->flags & (TD_TENSOR_STAGED | TD_TENSOR_PACKED));
    }
    td_reader_close(&reader);
    td_arena_free(&arena);
}

static void read_tensors(td_table *table)
{
    td_model_builder builder;
    td_model *model;
    td_error err;
    td_model_builder_init(&builder, "", table->file.name);
    td_model_builder_add_weights(&builder, &table->file, table);
    REQUIRE(td_model_builder_finish(&model, &builder, NULL, false, &err) == TD_OK);
    td_arena arena = {0};
    td_context context = {fuzz_engine(), .arena = &arena};
    const td_tensor_set *stored, *dequantized;
    REQUIRE(td_set_stored(&stored, &context, model, &err) == TD_OK);
    bool has_values = td_set_dequantized(&dequantized, &context, model, &err) == TD_OK;
    for (size_t i = 0; i < td_min(model->tensor_count, MAX_TENSORS); i++) {
        const td_tensor *tensor = &model->tensors[i];
        if (tensor->file ||
            (tensor->flags & TD_TENSOR_STAGED && tensor->extra->storage_bytes > MAX_STREAM_BYTES))
            continue;
        read_ends(stored, tensor, TD_DTYPE_UNKNOWN);
        if (has_values)
            read_ends(dequantized, tensor, TD_F32);
    }
    td_arena_free(&arena);
    td_cache_expire(context.engine->plans, UINT64_MAX);
    td_model_unref(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    td_file file = fuzz_file(data, size);
    td_table *table;
    td_error err;
    REQUIRE(td_table_read(&table, &file, &FUZZED_IMPORTER, &err) == TD_OK);
    if (table->code == TD_OK) {
        read_metadata(table);
        read_tensors(table);
    } else {
        REQUIRE(table->message[0] != '\0');
    }
    td_table_unref(table);

    /* And as a scan would, which lets every format look at it first. */
    REQUIRE(td_table_read(&table, &file, NULL, &err) == TD_OK);
    td_table_unref(table);
    return 0;
}
