/* The arrays that read files. No other kind but assemble knows a model or a file. */
#include <stdlib.h>

#include "core/array/nodes.h"
#include "core/base/util.h"
#include "core/formats/cursor.h"
#include "kernels/plain.h"

enum { STACK_BUFFER_BYTES = 16 * 1024 };

typedef struct stored {
    td_array array;
    const td_model *model;
    td_extent extent;
    const td_tensor *tensor; /* NULL for a run of a file */
} stored;

static const stored *stored_of(const td_node *node)
{
    return (const stored *)node->array;
}

static bool has_flag(const td_array *array, unsigned flags)
{
    const td_tensor *tensor = ((const stored *)array)->tensor;
    return tensor && tensor->flags & flags;
}

/* The id is there because two models' portable revisions can be equal. */
static void hash_origin(td_hash *hash, const td_array *array)
{
    const stored *s = (const stored *)array;
    td_hash_bytes(hash, s->model->revision, TD_TAG_DIGITS);
    td_hash_bytes(hash, s->model->id, strlen(s->model->id) + 1);
    td_hash_bytes(hash, s->extent.file->name, strlen(s->extent.file->name) + 1);
    td_hash_u64(hash, s->extent.offset);
    if (s->tensor)
        td_hash_field(hash, s->tensor->name, s->tensor->name_length);
}

static void swap_bytes(uint8_t *bytes, size_t length, const td_array *array)
{
    if (!has_flag(array, TD_TENSOR_BIG_ENDIAN))
        return;
    const td_dtype_info *type = &td_dtypes[array->dtype];
    size_t width = type->block_bytes / (type->type_class == TD_CLASS_COMPLEX ? 2 : 1);
    for (uint8_t *word = bytes; word < bytes + length; word += width) {
        if (width == 2)
            memcpy(word, &(uint16_t){__builtin_bswap16(td_load_u16(word))}, 2);
        else if (width == 4)
            memcpy(word, &(uint32_t){__builtin_bswap32(td_load_u32(word))}, 4);
        else
            memcpy(word, &(uint64_t){__builtin_bswap64(td_load_u64(word))}, 8);
    }
}

/* ---- Bytes that lie in the file ---- */

static td_status read_in_place(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                               td_reach reach, td_error *err)
{
    (void)reach;
    const td_extent *extent = &stored_of(node)->extent;
    size_t size = td_dtypes[node->array->dtype].block_bytes;
    TD_TRY(td_open_files_read(dst, &node->reader->files, extent->file,
                              extent->offset + first * size, count * size, err));
    swap_bytes(dst, count * size, node->array);
    return TD_OK;
}

static bool find_extent(td_extent *extent, const td_array *array)
{
    *extent = ((const stored *)array)->extent;
    return !has_flag(array, TD_TENSOR_BIG_ENDIAN);
}

static const td_array_ops in_place_ops = {"stored", .read = read_in_place, .hash = hash_origin,
                                          .find_extent = find_extent};

/* ---- Tensors that their importer reads ---- */

/* On the heap, since a stream points into it and may outlive its node. */
typedef struct importer_state {
    const td_importer *importer;
    uint64_t serial; /* of the tensor */
    td_tensor_spec spec;
    td_cursor cursor;
    void *stream;
    bool is_streaming, is_verified;
    uint64_t position; /* in the stream */
} importer_state;

typedef struct node_state {
    importer_state *importer;
    const uint8_t *staged; /* NULL if the staging cache has no room, and the tensor is streamed */
} node_state;

static importer_state *state_of(const td_node *node)
{
    return ((node_state *)node->state)->importer;
}

static void close_stream(importer_state *state)
{
    if (state->is_streaming)
        state->importer->stream_close(state->stream);
    state->is_streaming = false;
}

static void free_state(void *argument)
{
    importer_state *state = argument;
    close_stream(state);
    td_cursor_free(&state->cursor);
    free(state);
}

/* Called before each use of the cursor, since the reader may have reopened the file. */
static td_status open_file(td_node *node, td_error *err)
{
    td_cursor *cursor = &state_of(node)->cursor;
    TD_TRY(td_check_cancelled(&node->reader->cancel, err));
    return td_open_files_get(&cursor->fd, &node->reader->files, cursor->file, err);
}

/* Each item of a batch is an array of its own, so a stream goes on from where the last left it. */
static td_status open_importer(td_node *node, td_error *err)
{
    const stored *s = stored_of(node);
    td_leftover *leftover = &node->reader->leftover;
    importer_state *state = leftover->free == free_state ? leftover->value : NULL;
    if (state && state->serial == s->tensor->extra->serial &&
        state->cursor.file == s->extent.file) {
        *leftover = (td_leftover){0};
    } else {
        if (!(state = malloc(sizeof *state)))
            return td_fail_memory(err);
        *state = (importer_state){.importer = s->tensor->extra->importer,
                                  .serial = s->tensor->extra->serial,
                                  .spec = td_tensor_spec_of(s->tensor)};
        td_cursor_init(&state->cursor, s->extent.file, -1);
    }
    ((node_state *)node->state)->importer = state;
    return open_file(node, err);
}

/* A failure on a file that was being written to says nothing about the model. */
static td_status importer_result(td_node *node, td_status returned, td_error *err)
{
    td_status status = td_importer_result(returned, &state_of(node)->cursor, err);
    if (status == TD_OK)
        return TD_OK;
    close_stream(state_of(node));
    TD_TRY(td_open_files_check(&node->reader->files, err));
    return status;
}

static void close_importer(td_node *node)
{
    importer_state *state = state_of(node);
    if (state && state->is_streaming)
        td_reader_leave(node->reader, (td_leftover){state, free_state});
    else if (state)
        free_state(state);
}

/* Importers get aligned floats, and their NaNs become the one that every conversion gives. */
static td_status read_packed(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                             td_reach reach, td_error *err)
{
    (void)reach;
    importer_state *state = state_of(node);
    float values[STACK_BUFFER_BYTES / sizeof(float)];
    for (size_t done = 0, step; done < count; done += step) {
        step = td_min(count - done, TD_COUNT(values));
        TD_TRY(open_file(node, err));
        td_status status = state->importer->read_values(values, &state->cursor, &state->spec,
                                                        first + done, step, err);
        TD_TRY(importer_result(node, status, err));
        for (size_t i = 0; i < step; i++)
            td_write_float(dst + (done + i) * sizeof(float), values[i], TD_TO_F32);
    }
    return TD_OK;
}

static void add_packed_cost(td_cost *cost, const td_array *array)
{
    (void)array;
    cost->converts = true;
}

static const td_array_ops packed_ops = {
    "unpacked",      sizeof(node_state), .read = read_packed,    hash_origin,
    add_packed_cost, open_importer,      .close = close_importer};

/* ---- Staged tensors, which can only be decoded from their start ---- */

static uint64_t staged_bytes(const td_node *node)
{
    return stored_of(node)->tensor->extra->storage_bytes;
}

/* The stream's next bytes. A length of 0 asks the importer to check the stream's end. */
static td_status pull(uint8_t *dst, td_node *node, size_t length, td_error *err)
{
    enum { MAX_STEP = 1 << 20 }; /* between checks that the bytes are still wanted */
    importer_state *state = state_of(node);
    size_t done = 0;
    do {
        size_t step = td_min(length - done, MAX_STEP);
        TD_TRY(open_file(node, err));
        td_status status = state->importer->stream_read(state->stream, dst + done, step, err);
        TD_TRY(importer_result(node, status, err));
        state->position += step;
        done += step;
    } while (done < length);
    return TD_OK;
}

/* Going back means starting over. */
static td_status read_stream(uint8_t *dst, td_node *node, uint64_t at, size_t length, td_error *err)
{
    importer_state *state = state_of(node);
    if (!state->is_streaming || at < state->position) {
        close_stream(state);
        TD_TRY(open_file(node, err));
        td_seek(&state->cursor, state->spec.offset);
        td_status opened =
            state->importer->stream_open(&state->stream, &state->cursor, &state->spec, err);
        state->is_streaming = opened == TD_OK;
        state->position = 0;
        TD_TRY(importer_result(node, opened, err));
    }
    uint8_t skipped[STACK_BUFFER_BYTES];
    while (state->position < at)
        TD_TRY(pull(skipped, node, td_min(at - state->position, sizeof skipped), err));
    if (length)
        TD_TRY(pull(dst, node, length, err));
    return state->position == staged_bytes(node) ? pull(skipped, node, 0, err) : TD_OK;
}

static td_status stage(void *dst, td_arena *arena, void *context, td_error *err)
{
    (void)arena;
    td_node *node = context;
    TD_TRY(read_stream(dst, node, 0, staged_bytes(node), err));
    close_stream(state_of(node));
    return td_open_files_check(&node->reader->files, err);
}

static td_status open_staged(td_node *node, td_error *err)
{
    TD_TRY(open_importer(node, err));
    const stored *s = stored_of(node);
    const td_stamp *stamp = &s->extent.file->stamp;
    td_cache_key key;
    td_hash hash = td_hash_begin();
    td_hash_u64(&hash, s->tensor->extra->serial);
    td_hash_bytes(&hash, stamp, offsetof(td_stamp, has_writer));
    TD_TRY(td_hash_end(key.digest, &hash, err));

    td_reader *reader = node->reader;
    td_cache_maker maker = {stage, node, staged_bytes(node), staged_bytes(node), true};
    const void *bytes;
    TD_TRY(td_cache_get(&bytes, reader->engine->staging, &key, &maker, &reader->arena,
                        &reader->cancel, err));
    ((node_state *)node->state)->staged = bytes;
    node->is_sequential = !bytes;
    return TD_OK;
}

static td_status read_staged(uint8_t *dst, td_node *node, uint64_t first, size_t count,
                             td_reach reach, td_error *err)
{
    (void)reach;
    const node_state *state = node->state;
    size_t size = td_dtypes[node->array->dtype].block_bytes;
    if (state->staged)
        memcpy(dst, state->staged + first * size, count * size);
    else
        TD_TRY(read_stream(dst, node, first * size, count * size, err));
    swap_bytes(dst, count * size, node->array);
    return TD_OK;
}

/* Damage to a stream shows only at its end. */
static td_status verify_staged(td_node *node, td_error *err)
{
    importer_state *state = state_of(node);
    if (!state->is_streaming || state->is_verified)
        return TD_OK;
    TD_TRY(read_stream(NULL, node, staged_bytes(node), 0, err));
    state->is_verified = true;
    return TD_OK;
}

static void add_staged_cost(td_cost *cost, const td_array *array)
{
    (void)array;
    cost->stages = true;
}

static const td_array_ops staged_ops = {"stored",      sizeof(node_state), .read = read_staged,
                                        hash_origin,   add_staged_cost,    open_staged,
                                        verify_staged, close_importer};

/* ---- Constructors ---- */

static td_array *make(td_arena *arena, td_array fields, const td_model *model, td_extent extent,
                      const td_tensor *tensor)
{
    stored *made = td_array_new(arena, sizeof *made, fields);
    if (made)
        *made = (stored){made->array, model, extent, tensor};
    return (td_array *)made;
}

const td_array *td_stored(td_arena *arena, const td_model *model, const td_tensor *tensor)
{
    if (tensor->extra && tensor->extra->tiling)
        return td_assemble(arena, model, tensor);
    const uint64_t *strides = tensor->extra ? tensor->extra->strides : NULL;
    td_array fields = {tensor->flags & TD_TENSOR_STAGED ? &staged_ops : &in_place_ops,
                       tensor->dtype, tensor->ndim, .shape = tensor->shape};
    if (strides) { /* the storage that the strides lead into is flat */
        uint64_t elements = tensor->extra->storage_bytes / td_dtypes[tensor->dtype].block_bytes;
        fields.ndim = 1;
        if (!(fields.shape = td_arena_copy(arena, &elements, sizeof elements)))
            return NULL;
    }
    td_array *array = make(arena, fields, model, td_model_extent_of(model, tensor), tensor);
    if (strides)
        return td_gather_strided(arena, array, strides, tensor->shape, tensor->ndim);
    if (array)
        array->bytes = tensor->bytes;
    return array;
}

const td_array *td_stored_values(td_arena *arena, const td_model *model, const td_tensor *tensor)
{
    const uint64_t *strides = tensor->extra->strides;
    td_array fields = {&packed_ops, TD_F32, tensor->ndim, .shape = tensor->shape};
    if (strides) { /* as above, over the values of the storage */
        uint64_t elements = 1;
        for (size_t axis = 0; axis < tensor->ndim; axis++)
            elements += (tensor->shape[axis] - 1) * strides[axis];
        fields.ndim = 1;
        if (!(fields.shape = td_arena_copy(arena, &elements, sizeof elements)))
            return NULL;
    }
    const td_array *array = make(arena, fields, model, td_model_extent_of(model, tensor), tensor);
    return strides ? td_gather_strided(arena, array, strides, tensor->shape, tensor->ndim) : array;
}

const td_array *td_stored_bytes(td_arena *arena, const td_model *model, td_extent extent,
                                uint64_t length)
{
    td_array fields = {&in_place_ops, TD_U8, 1,
                       .shape = td_arena_copy(arena, &length, sizeof length)};
    return fields.shape ? make(arena, fields, model, extent, NULL) : NULL;
}

td_status td_stored_open_files(td_open_files *files, const td_array *array, td_error *err)
{
    if (array->ops->hash == hash_origin)
        return td_open_files_get(&(int){0}, files, ((const stored *)array)->extent.file, err);
    uint64_t first = 0;
    td_reach reach = {.end = td_array_elements(array)};
    if (td_is_assembled(array))
        return td_assemble_verify(array, first, reach, err);
    if (array->input_count && td_is_assembled(array->inputs[0]) &&
        td_gather_bounds(&first, &reach, array))
        return td_assemble_verify(array->inputs[0], first, reach, err);
    for (size_t i = 0; i < array->input_count; i++)
        TD_TRY(td_stored_open_files(files, array->inputs[i], err));
    return TD_OK;
}
