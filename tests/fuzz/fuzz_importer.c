/* Gives the input to one importer as a file, and then does with the result what clients can: reads
 * its metadata, and both ends of its first tensors, as stored and converted. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/base/json.h"
#include "core/base/util.h"
#include "core/catalog/draft.h"
#include "core/formats/meta.h"
#include "core/formats/registry.h"
#include "core/view/view.h"

enum { MOST_TENSORS = 8, READ_BYTES = 4096, STAGING_BYTES = 64 * 1024, LARGEST_STREAM = 1 << 22 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition)
{
    if (!condition)
        abort();
}

static const td_engine *shared_engine(void)
{
    static td_engine engine;
    td_error err;
    if (!engine.pool)
        require(td_pool_new(&engine.pool, 1, ~0u, NULL, &err) == TD_OK &&
                td_staging_new(&engine.staging, STAGING_BYTES, &err) == TD_OK);
    return &engine;
}

static void read_metadata(const td_table *table)
{
    td_meta meta = {0};
    td_buffer text = {0};
    td_error err;
    if (td_meta_read(&meta, table, &err) == TD_OK) {
        td_meta_append_common(&text, &meta);
        td_meta_append_raw(&text, &meta);
        require(td_is_utf8(td_text_in(&text)));
    }
    td_buffer_free(&text);
    td_meta_free(&meta);
}

static void read_ends(td_model *model, const td_tensor *tensor, td_dtype dtype)
{
    td_view *view;
    const td_output *output;
    td_error err = {0};
    require(td_view_new(&view, model, shared_engine(), &err) == TD_OK);
    if (td_view_plan(&output, view, tensor, &(td_ask){.dtype = dtype}, &err) == TD_OK &&
        td_view_add_output(view, output, &err) == TD_OK) {
        uint8_t bytes[READ_BYTES];
        size_t length = td_min(output->bytes, sizeof bytes);
        td_status status = td_view_read(view, bytes, 0, length, &err);
        if (status == TD_OK)
            status = td_view_read(view, bytes, output->bytes - length, length, &err);
        /* A validated tensor that lies in place is always readable. */
        require(status == TD_OK || tensor->flags & (TD_TENSOR_STAGED | TD_TENSOR_PACKED));
    }
    td_view_free(view);
}

static void read_tensors(td_table *table)
{
    td_draft draft;
    td_model *model;
    td_error err;
    td_draft_init(&draft, "", table->file.name);
    td_draft_add_weights(&draft, &table->file, table);
    require(td_draft_finish(&model, &draft, NULL, false, &err) == TD_OK);
    for (size_t i = 0; i < td_min(model->tensor_count, MOST_TENSORS); i++) {
        const td_tensor *tensor = &model->tensors[i];
        if (tensor->file ||
            (tensor->flags & TD_TENSOR_STAGED && tensor->extra->storage_bytes > LARGEST_STREAM))
            continue;
        read_ends(model, tensor, TD_DTYPE_UNKNOWN);
        read_ends(model, tensor, TD_F32);
    }
    td_model_unref(model);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int fd = memfd_create("input", 0);
    struct stat info;
    require(fd >= 0 && write(fd, data, size) == (ssize_t)size && fstat(fd, &info) == 0);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);

    td_file file = {"input", path, td_stamp_of(&info)};
    td_table *table;
    td_error err;
    require(td_table_read(&table, &file, &FUZZED_IMPORTER, &err) == TD_OK);
    if (table->code == TD_OK) {
        read_metadata(table);
        read_tensors(table);
    } else {
        require(table->message[0] != '\0');
    }
    td_table_unref(table);

    /* And as a scan would, which lets every format look at it first. */
    require(td_table_read(&table, &file, NULL, &err) == TD_OK);
    td_table_unref(table);
    close(fd);
    return 0;
}
