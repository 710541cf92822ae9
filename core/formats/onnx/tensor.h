/* One ONNX tensor: its type, its shape, and where its bytes are. */
#pragma once

#include "core/base/arena.h"
#include "core/formats/onnx/protobuf.h"

/* The repeated field that holds a tensor's numbers. It is the `detail` of a staged tensor, whose
 * offset and bytes are those of the message around the field. */
typedef struct td_onnx_numbers {
    uint32_t field;
    td_wire wire;   /* of one number */
    uint32_t width; /* how many of its low bytes the tensor keeps */
} td_onnx_numbers;

/* These describe a tensor in a spec whose pointers lead into the arena. The first two read a
 * TensorProto and a SparseTensorProto. The third reads the value of a Constant node that is a plain
 * number, string or list; for any other attribute it leaves spec->dtype NULL. */
td_status td_onnx_read_tensor(td_tensor_spec *spec, td_cursor *in, td_span tensor, td_arena *arena,
                              td_error *err);
td_status td_onnx_read_sparse(td_tensor_spec *spec, td_cursor *in, td_span sparse, td_arena *arena,
                              td_error *err);
td_status td_onnx_read_literal(td_tensor_spec *spec, td_cursor *in, td_span attribute,
                               td_arena *arena, td_error *err);

/* Copies a name into the arena. */
td_status td_onnx_keep_name(td_text *name, td_cursor *in, td_span span, td_arena *arena,
                            td_error *err);

/* The importer's stream functions, for numbers that are varints or lie in several runs. */
td_status td_onnx_stream_open(void **stream, td_cursor *in, const td_tensor_spec *tensor,
                              td_error *err);
td_status td_onnx_stream_read(void *stream, void *dst, size_t length, td_error *err);
