/* tensord's importer interface. The built-in formats and plugins implement the same td_importer.
 *
 * Handles are opaque, dtypes cross by name, and structs carry their size and grow only at the end,
 * so a plugin built against this header loads in every later release. Pointers passed to tensord
 * are borrowed for the call. Importer functions may run at once, each on its own cursor. */
#ifndef TENSORD_PLUGIN_H
#define TENSORD_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TD_API __attribute__((visibility("default")))
#define TD_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

enum { TD_PLUGIN_ABI = 1, TD_MAX_RANK = 64 };

/* ---- Errors ---- */

typedef int td_status;
enum {
    TD_OK = 0,
    TD_INVALID_MODEL = 1,     /* the file is corrupt, or past a limit */
    TD_UNSUPPORTED_DTYPE = 2, /* the file is sound, but its type is unknown */
    TD_NO_MEMORY = 3,
    TD_IO_ERROR = 4,
};

typedef struct td_error td_error;

/* Records a sentence that names the cause and the cure, and returns code. */
TD_API TD_PRINTF(3, 4) __attribute__((warn_unused_result)) td_status
    td_fail(td_error *err, td_status code, const char *format, ...);

/* For functions that hold nothing to release. */
#define TD_TRY(call)                      \
    do {                                  \
        td_status td_try_status = (call); \
        if (td_try_status != TD_OK)       \
            return td_try_status;         \
    } while (0)

/* ---- Reading a file ----
 *
 * A read past the end, or one that fails, gives zeros and marks the cursor for good. So an importer
 * reads a whole record and then calls td_cursor_check once. */

typedef struct td_cursor td_cursor;

/* Numbers are little-endian until td_cursor_set_big_endian says otherwise. */
TD_API uint8_t td_take_u8(td_cursor *in);
TD_API uint16_t td_take_u16(td_cursor *in);
TD_API uint32_t td_take_u32(td_cursor *in);
TD_API uint64_t td_take_u64(td_cursor *in);
TD_API void td_cursor_set_big_endian(td_cursor *in, int big_endian);

/* The next `length` bytes (at most 64 MiB), without a terminator, valid until the next call on the
 * cursor. NULL when they cannot be read. */
TD_API const void *td_take_bytes(td_cursor *in, uint64_t length);
/* Copies the next `length` bytes, without reading ahead. */
TD_API void td_take_into(td_cursor *in, void *dst, size_t length);

TD_API void td_skip(td_cursor *in, uint64_t length);
TD_API void td_seek(td_cursor *in, uint64_t offset);
TD_API uint64_t td_tell(const td_cursor *in);
TD_API uint64_t td_remaining(const td_cursor *in);
TD_API uint64_t td_cursor_size(const td_cursor *in);
/* The name that the file is listed under, without its directory. */
TD_API const char *td_cursor_name(const td_cursor *in);
TD_API __attribute__((warn_unused_result)) td_status td_cursor_check(const td_cursor *in,
                                                                     td_error *err);

/* ---- Reporting tensors ----
 *
 * tensord checks what is reported: overflow, lengths against shapes, extents against the file, and
 * duplicate names. */

enum {
    /* The format states no length: `bytes` is ignored and follows from shape and dtype. */
    TD_TENSOR_UNSIZED = 1 << 0,
    /* Elements are stored big-endian. tensord swaps them. */
    TD_TENSOR_BIG_ENDIAN = 1 << 1,
    /* The bytes in the file are encoded (deflate, varints). The stream functions decode them. */
    TD_TENSOR_STAGED = 1 << 2,
    /* The bytes are the format's own quantization, and `dtype` is a free name. They are served
     * whole as stored; read_values gives the real values. */
    TD_TENSOR_PACKED = 1 << 3,
    TD_TENSOR_HAS_PARAM_ID = 1 << 4,
    /* The stored numbers need scales from another tensor, so tensord never converts them. */
    TD_TENSOR_NEEDS_SCALES = 1 << 5,
};

typedef struct td_tensor_spec {
    uint32_t struct_size;
    uint32_t flags;
    const char *name;
    size_t name_length;
    /* As safetensors or ggml spells it. A tensor of any other type is listed but not served. */
    const char *dtype;
    size_t rank;
    const uint64_t *shape; /* outermost first */
    /* In elements, or NULL for row-major order. With strides, `bytes` is how much storage there is
     * from `offset` on, and may be more than the tensor uses. */
    const uint64_t *strides;
    uint64_t offset, bytes;
    /* NULL, or the path of the file that holds the bytes, below this file's directory. */
    const char *file;
    uint64_t param_id;
    /* Private data of the importer. tensord copies it, 8-byte aligned, and passes it back to
     * stream_open and read_values. */
    const void *detail;
    size_t detail_size;
} td_tensor_spec;

typedef struct td_builder td_builder;

TD_API __attribute__((warn_unused_result)) td_status
td_builder_add(td_builder *table, const td_tensor_spec *tensor, td_error *err);
/* Added to the offset of every tensor in this file, for formats that learn it last. */
TD_API void td_builder_set_data_start(td_builder *table, uint64_t offset);
TD_API void td_builder_set_version(td_builder *table, uint32_t format_version);
TD_API void td_builder_set_alignment(td_builder *table, uint32_t alignment);
/* Makes two tensors that share a byte an error. */
TD_API void td_builder_forbid_overlap(td_builder *table);
/* Says that this file is part `index` (from 0) of `count`, which hold `tensors` in all. */
TD_API void td_builder_set_split(td_builder *table, uint32_t index, uint32_t count,
                                 uint64_t tensors);
TD_API TD_PRINTF(2, 3) void td_builder_warn(td_builder *table, const char *format, ...);

/* ---- Reporting metadata ----
 *
 * A series of td_meta_key calls, each followed by one value. Lists and maps nest and are closed by
 * td_meta_end; inside a map, keys and values alternate likewise. Report everything: tensord drops
 * what was not asked for. */

typedef struct td_meta td_meta;

TD_API void td_meta_key(td_meta *out, const char *key, size_t length);
TD_API void td_meta_text(td_meta *out, const char *text, size_t length);
TD_API void td_meta_int(td_meta *out, int64_t value);
TD_API void td_meta_uint(td_meta *out, uint64_t value);
TD_API void td_meta_float(td_meta *out, double value);
TD_API void td_meta_bool(td_meta *out, int value);
TD_API void td_meta_null(td_meta *out);
TD_API void td_meta_begin_list(td_meta *out);
TD_API void td_meta_begin_map(td_meta *out);
TD_API void td_meta_end(td_meta *out);

/* ---- The importer ---- */

typedef struct td_importer {
    uint32_t abi;         /* TD_PLUGIN_ABI */
    uint32_t struct_size; /* members beyond it count as NULL */
    const char *format;

    /* Reports every tensor without reading its data. A file that yields none is not listed. */
    td_status (*read_table)(td_builder *table, td_cursor *in, td_error *err);

    /* Optional. Called whenever a client asks for metadata, which is not kept in memory. */
    td_status (*read_metadata)(td_meta *out, td_cursor *in, td_error *err);

    /* For staged tensors: the decoded storage, in order from its first byte. The cursor starts at
     * the tensor's offset; it and the spec stay valid until stream_close, which follows every
     * successful stream_open. stream_read gives exactly `length` bytes or fails. It is called with
     * a length of 0 once the last byte is read, and then fails if the data is longer or damaged. */
    td_status (*stream_open)(void **stream, td_cursor *in, const td_tensor_spec *tensor,
                             td_error *err);
    td_status (*stream_read)(void *stream, void *dst, size_t length, td_error *err);
    void (*stream_close)(void *stream);

    /* For packed tensors: the real values of elements [first, first + count), in row-major order.
     */
    td_status (*read_values)(float *dst, td_cursor *in, const td_tensor_spec *tensor,
                             uint64_t first, size_t count, td_error *err);
} td_importer;

/* The one symbol that a plugin exports. */
TD_API extern const td_importer td_plugin;

#ifdef __cplusplus
}
#endif

#endif
