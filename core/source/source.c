#include "core/source/source.h"

#include "core/base/util.h"
#include "core/formats/registry.h"
#include "kernels/plain.h"

enum { STACK_BUFFER_BYTES = 16 * 1024 };

static void close_stream(td_source *source)
{
    if (source->streaming)
        source->tensor->extra->importer->stream_close(source->stream);
    source->streaming = false;
}

static void close_tensor(td_source *source)
{
    close_stream(source);
    td_cursor_free(&source->cursor);
    if (source->staged)
        td_staging_release(source->staging, source->staged);
    source->staged = NULL;
    source->tensor = NULL;
    source->verified = false;
}

void td_source_close(td_source *source)
{
    close_tensor(source);
    if (source->file)
        td_file_close(source->file, source->fd);
    source->file = NULL;
}

td_status td_source_check(const td_source *source, td_error *err)
{
    return source->file ? td_file_check_unwritten(source->file, source->fd, err) : TD_OK;
}

td_status td_source_open_file(td_source *source, const td_file *file, td_error *err)
{
    if (source->file == file)
        return TD_OK;
    TD_TRY(td_source_check(source, err));
    td_source_close(source);
    TD_TRY(td_file_open(&source->fd, file, err));
    source->file = file;
    td_status status = td_file_check_closed(file, err);
    if (status != TD_OK)
        td_source_close(source);
    return status;
}

/* A failure on a file that was being written to says nothing about the model. */
static td_status importer_result(td_source *source, td_status returned, td_error *err)
{
    td_status status = td_importer_result(returned, &source->cursor, err);
    if (status != TD_OK)
        TD_TRY(td_source_check(source, err));
    return status;
}

static td_status pull(td_source *source, uint8_t *dst, size_t length, td_error *err)
{
    const td_importer *importer = source->tensor->extra->importer;
    source->streamed += length;
    return importer_result(source, importer->stream_read(source->stream, dst, length, err), err);
}

/* Decodes bytes [at, at + length) of a staged tensor. Going back means starting over. */
static td_status read_stream(td_source *source, uint8_t *dst, uint64_t at, size_t length,
                             td_error *err)
{
    const td_tensor_extra *extra = source->tensor->extra;
    if (!source->streaming || at < source->streamed) {
        close_stream(source);
        td_seek(&source->cursor, source->spec.offset);
        td_status opened =
            extra->importer->stream_open(&source->stream, &source->cursor, &source->spec, err);
        source->streaming = opened == TD_OK;
        source->streamed = 0;
        TD_TRY(importer_result(source, opened, err));
    }
    uint8_t skipped[STACK_BUFFER_BYTES];
    while (source->streamed < at)
        TD_TRY(pull(source, skipped, td_min(at - source->streamed, sizeof skipped), err));
    if (length)
        TD_TRY(pull(source, dst, length, err));
    return source->streamed == extra->storage_bytes ? pull(source, skipped, 0, err) : TD_OK;
}

td_status td_source_verify(td_source *source, td_error *err)
{
    if (source->streaming && !source->verified)
        TD_TRY(read_stream(source, NULL, source->tensor->extra->storage_bytes, 0, err));
    source->verified = source->streaming;
    return TD_OK;
}

static td_status stage(void *context, uint8_t *dst, td_error *err)
{
    td_source *source = context;
    TD_TRY(read_stream(source, dst, 0, source->tensor->extra->storage_bytes, err));
    close_stream(source);
    return td_source_check(source, err);
}

td_status td_source_open_tensor(td_source *source, const td_file *file, const td_tensor *tensor,
                                td_error *err)
{
    if (source->tensor == tensor)
        return TD_OK;
    TD_TRY(td_source_open_file(source, file, err));
    close_tensor(source);
    source->tensor = tensor;
    if (!(tensor->flags & (TD_TENSOR_STAGED | TD_TENSOR_PACKED)))
        return TD_OK;

    td_cursor_init(&source->cursor, file, source->fd);
    source->spec = td_tensor_spec_of(tensor);
    td_status status = TD_OK;
    if (tensor->flags & TD_TENSOR_STAGED)
        status =
            td_staging_acquire(&source->staged, source->staging, tensor, file, stage, source, err);
    if (status != TD_OK)
        close_tensor(source);
    return status;
}

/* Importers get aligned floats, and their NaNs become the one that every conversion gives. */
static td_status read_values(td_source *source, uint8_t *dst, uint64_t first, size_t count,
                             td_error *err)
{
    const td_importer *importer = source->tensor->extra->importer;
    float values[STACK_BUFFER_BYTES / sizeof(float)];
    for (size_t done = 0, step; done < count; done += step) {
        step = td_min(count - done, TD_COUNT(values));
        td_status status =
            importer->read_values(values, &source->cursor, &source->spec, first + done, step, err);
        TD_TRY(importer_result(source, status, err));
        for (size_t i = 0; i < step; i++)
            td_write_float(dst + (done + i) * sizeof(float), values[i], TD_TO_F32);
    }
    return TD_OK;
}

static void swap_bytes(uint8_t *bytes, size_t length, size_t width)
{
    for (uint8_t *word = bytes; word < bytes + length; word += width) {
        if (width == 2)
            memcpy(word, &(uint16_t){__builtin_bswap16(td_load_u16(word))}, 2);
        else if (width == 4)
            memcpy(word, &(uint32_t){__builtin_bswap32(td_load_u32(word))}, 4);
        else
            memcpy(word, &(uint64_t){__builtin_bswap64(td_load_u64(word))}, 8);
    }
}

td_status td_source_read(td_source *source, uint8_t *dst, uint64_t first, size_t count,
                         td_error *err)
{
    const td_tensor *tensor = source->tensor;
    if (tensor->flags & TD_TENSOR_PACKED)
        return read_values(source, dst, first, count, err);

    const td_dtype_info *type = &td_dtypes[tensor->dtype];
    uint64_t at = first * type->block_bytes;
    size_t length = count * type->block_bytes;
    if (source->staged)
        memcpy(dst, td_staged_bytes(source->staged) + at, length);
    else if (tensor->flags & TD_TENSOR_STAGED)
        TD_TRY(read_stream(source, dst, at, length, err));
    else
        TD_TRY(td_file_read(dst, source->file, source->fd, tensor->offset + at, length, err));

    if (tensor->flags & TD_TENSOR_BIG_ENDIAN)
        swap_bytes(dst, length, type->block_bytes / (type->type_class == TD_CLASS_COMPLEX ? 2 : 1));
    return TD_OK;
}
